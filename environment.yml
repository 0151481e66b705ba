name: orderless
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch>=2.11 # torch
  - torchvision>=0.26
  - numba>=0.61
  - jupyterlab
  - jupytext
  - seaborn
  - papermill
  - pip
  - pip:
      - -e .[heic,test]

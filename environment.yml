name: orderless
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch>=2.11,<2.15 # torch
  - torchvision
  - numba
  - jupyterlab
  - jupytext
  - seaborn
  - papermill
  - pip
  - pip:
      - -e .[test]

"""Train the runs that are not stored yet, here or through submitit, and return them all."""

import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Container, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from filelock import FileLock, Timeout

from lab.data.identity import data_digest
from lab.runs import code, distributed, results
from lab.runs.study import Study, committed_results
from lab.runs.training import Job, Row
from lab.show.progress import progress
from orderless.influence.describing import LOADERS

STORED_ONLY = "ORDERLESS_STORED_ONLY"  # if this variable is set, nothing may train
VISIBLE = "CUDA_VISIBLE_DEVICES"
JOB_MINUTES = {"local": 30 * 24 * 60, "slurm": 24 * 60}  # SBATCH_TIMELIMIT overrides Slurm's
# Each is shown a sweep's study, name, runs with their records, and `fit`. `make verify` adds one.
watchers: list[Callable[..., None]] = []


def sweep(
    study: Study,
    name: str,
    runs: Iterable[Any],
    network: Callable[[Any], Any],
    fit: Callable[[Any, Job], list[Row]],
) -> pd.DataFrame:
    """One line for each row that `fit(run, job)` returns, beside the run's fields.

    A run is a dataclass with a `seed` and everything else that its result depends on, except the
    structure of `network(run)`. Torch is seeded before `fit` is called.
    """
    with torch.random.fork_rng(devices=[]):
        keyed = {results.run_key(asdict(run), str(network(run))): run for run in runs}
    stored = _finished(study, keyed)
    missing = {key: run for key, run in keyed.items() if key not in stored}
    if missing and os.environ.get(STORED_ONLY):
        raise ValueError(
            f"{len(missing)} runs of the sweep {name!r} are not stored. "
            f"Train them with: make run PROFILE=standard NB={study.name}"
        )
    recipe = code.digest(network, fit)
    _name_outdated(name, keyed, stored, recipe)
    if missing:
        worker = _Worker(study, name, fit, recipe)
        if study.profile == "quick":  # so that the tests notice for every sweep
            code.check_portable(worker, missing)
        if (study.retrain or study.profile == "quick") and distributed.rank() == 0:
            for key in missing:
                worker.checkpoint(key).unlink(missing_ok=True)
        with progress(description=name, total=len(missing), unit="run") as bar:
            if distributed.size() > 1:
                worker.together(missing)
            elif study.executor == "in-process":
                worker(missing, bar)
            else:
                _submit(worker, missing, bar)
        stored = _finished(study, keyed)
    records = [stored[key] for key in keyed]
    for watcher in watchers:
        watcher(study, name, list(zip(keyed.values(), records, strict=True)), fit)
    diverged = [record for record in records if record["diverged"]]
    minutes = sum(record["seconds"] for record in records) / 60
    devices = " and ".join(sorted({record["device"] for record in records}))
    print(
        f"{name}: {len(keyed) - len(missing)} runs loaded, {len(missing)} trained, "
        f"{len(diverged)} diverged. Together they took {minutes:.1f} minutes on {devices}."
    )
    for record in diverged:
        print("  diverged:", json.dumps(record["config"]))
    return _frame(records)


def computed(study: Study, fit: Callable[[Any, Job], list[Row]], run: Any, job: Job) -> list[Row]:
    """One run's rows, from its seed."""
    threads = torch.get_num_threads()
    # Sums depend on the thread count in their last bits, so every executor uses the same.
    torch.set_num_threads(study.threads)
    try:
        torch.manual_seed(run.seed)
        return fit(run, job)
    finally:
        torch.set_num_threads(threads)


def _name_outdated(
    name: str, runs: dict[str, Any], stored: dict[str, results.Record], recipe: str
) -> None:
    """A run without digests, or data that is absent, leaves nothing to compare."""
    changed: dict[str, list[str]] = {"data": [], "recipe": []}
    for key, record in stored.items():
        for part, today in {"data": data_digest(asdict(runs[key])), "recipe": recipe}.items():
            if today and (record.get("digests", {}).get(part) or today) != today:
                changed[part].append(f"\n  {key} {json.dumps(record['config'])}")
    for part, named in changed.items():
        if named:
            what = "other data" if part == "data" else "other code"
            advice = "Set retrain to train them again."
            print(
                f"{name}: {len(named)} stored runs come from {what} than today's. {advice}",
                *named,
                sep="",
            )


def _finished(study: Study, keys: Container[str]) -> dict[str, results.Record]:
    """Under torchrun, what the first process finds counts for all."""
    found = {key: record for key, record in study.finished_runs().items() if key in keys}
    return distributed.gathered(found)[0]


def paper_runs(study: Study, name: str) -> pd.DataFrame:
    """What the `paper` profile has stored for a sweep; empty if nobody has run it."""
    return committed_runs(study.name, name, "paper")


def committed_runs(notebook: str, name: str, profile: str = "standard") -> pd.DataFrame:
    """All that a notebook has stored for a sweep, oldest first."""
    path = committed_results(notebook, profile) / f"{name}.jsonl"
    return _frame(results.read_file(path) if path.exists() else [])


def _frame(records: list[results.Record]) -> pd.DataFrame:
    return pd.DataFrame(
        {**record["config"], "device": record["device"], "diverged": False, **row}
        for record in records
        for row in record["rows"]
    )


@dataclass
class _Worker:
    """Trains runs that nobody has finished. Locks let any number of workers share a list."""

    study: Study
    name: str
    fit: Callable[[Any, Job], list[Row]]
    recipe: str  # the digest of its code

    def __call__(self, runs: dict[str, Any], bar: Any = None) -> None:
        def report(text: str) -> None:
            if bar is not None:
                bar.set_postfix_str(text, refresh=False)
                bar.update(0)

        waiting = dict(runs)
        for patient in (False, True):  # first skip what others hold, then wait for it
            for key, run in list(waiting.items()):
                lock = FileLock(self.checkpoint(key).with_suffix(".lock"))
                try:
                    lock.acquire(blocking=patient)
                except Timeout:
                    continue
                try:
                    if key not in self.study.finished_runs():
                        job = Job(run.seed, self.study.device, self.checkpoint(key), report)
                        self._train(key, run, job)
                finally:
                    lock.release()
                del waiting[key]
                if bar is not None:
                    bar.update()

    def together(self, runs: dict[str, Any]) -> None:
        """All of torchrun's processes train each run, and the first one stores it."""
        for key, run in runs.items():
            checkpoint = self.checkpoint(key)
            self._train(key, run, Job(run.seed, self.study.device, checkpoint, lambda _: None))

    def checkpoint(self, key: str) -> Path:
        folder = self.study.scratch / "checkpoints" / self.study.name
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{key}.pt"

    def _train(self, key: str, run: Any, job: Job) -> None:
        # A resumed run keeps the digest of the code that began it.
        began = job.checkpoint.with_suffix(".recipe")
        if distributed.rank() == 0 and not (job.checkpoint.exists() and began.exists()):
            began.write_text("unknown" if job.checkpoint.exists() else self.recipe)
        origin = results.provenance(job.device, self.study.threads)
        start = time.perf_counter()
        rows = computed(self.study, self.fit, run, job)
        record = {
            "key": key,
            "config": asdict(run),
            "rows": rows,
            "diverged": any(row.get("diverged") for row in rows),
            "seconds": round(time.perf_counter() - start, 1),
            **origin,
        }
        if distributed.rank() == 0:
            record["digests"] = {"data": data_digest(asdict(run)), "recipe": began.read_text()}
            results.store(self.study.results / f"{self.name}.jsonl", record)
            job.checkpoint.unlink(missing_ok=True)
            began.unlink()


def _submit(worker: _Worker, runs: dict[str, Any], bar: Any) -> None:
    """Slurm gets a job per run; a local machine gets as many workers as it has room for."""
    import submitit

    study = worker.study
    on_gpu = study.device.type == "cuda"
    executor = submitit.AutoExecutor(
        study.scratch / "submitit",
        study.executor,
        local_python=_python(same_gpus=True),
        slurm_python=_python(same_gpus=False),
    )
    executor.update_parameters(
        name=study.name,
        timeout_min=JOB_MINUTES[study.executor],
        cpus_per_task=study.threads + LOADERS * on_gpu,
        **({"gpus_per_node": 1} if on_gpu else {}),
    )
    if study.executor == "slurm":
        shares = [{key: run} for key, run in runs.items()]
    else:
        room = 2 if on_gpu else max(1, (os.cpu_count() or 1) // study.threads)
        shares = [runs] * min(room, len(runs))
    jobs = executor.map_array(worker, shares)
    try:
        while not all(job.done() for job in jobs):
            bar.update(len(runs.keys() & study.finished_runs().keys()) - bar.n)
            time.sleep(2)
        for job in jobs:
            job.result()
    except BaseException:
        for job in jobs:
            job.cancel(check=False)
        raise


def _python(*, same_gpus: bool) -> str:
    """The shell command that starts a worker's Python. It finds `lab`, which is in no wheel."""
    command = ["env"]
    if same_gpus:  # submitit would show a local job the first GPU alone
        gpus = os.environ.get(VISIBLE)
        command += ["-u", VISIBLE] if gpus is None else [f"{VISIBLE}={gpus}"]
    folders = [str(Path(__file__).resolve().parents[2])]
    if inherited := os.environ.get("PYTHONPATH"):
        folders.append(inherited)
    return shlex.join([*command, f"PYTHONPATH={os.pathsep.join(folders)}", sys.executable])

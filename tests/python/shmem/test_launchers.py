"""The ranks of a job meet, and those of two jobs never do. Slurm is simulated by its variables."""

import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

ALLOCATION = {"SLURM_JOB_ID": "7"}
STEP = {**ALLOCATION, "SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
MPICH = "mpiexec.hydra -launcher fork -iface lo"
OPEN_MPI = (
    "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none"
    " --mca plm isolated --mca oob_tcp_if_include lo"
)
MASTER = "MASTER_ADDR=localhost MASTER_PORT=29500"
TORCHRUN = f"{MASTER} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none"
SRUN = "SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1"
# These start the command that follows them.
WRAPPER = "timeout 100"
COPY_RANK = f"""sh -c '{MASTER} RANK=$PMI_RANK WORLD_SIZE=$PMI_SIZE "$@"; exit' sh"""


def by_hand(variables):
    """A launcher of two ranks that only sets `variables`, in which $r is the rank."""
    return f"""sh -c 'for r in 0 1; do env {variables} "$@" & done; wait' sh"""


@pytest.fixture(scope="module")
def program(tmp_path_factory, checkout, build_dir):
    program = tmp_path_factory.mktemp("launchers") / "two_jobs"
    source = Path(__file__).with_name("two_jobs.c")
    flags = f"-I{checkout}/include", f"-L{build_dir}", f"-Wl,-rpath,{build_dir}", "-lmegaweave"
    subprocess.run(["cc", source, *flags, "-o", program], check=True)
    return program


@pytest.fixture
def start(program, tmp_path, build_dir):
    jobs = []

    def start(launcher, tag, **variables):
        for name in "mpiexec.hydra", "mpirun.openmpi":
            if name in launcher and not shutil.which(name):
                pytest.skip(f"needs {name}")
        command = [*shlex.split(launcher.replace("TAG", tag)), program, tmp_path, tag]
        # Two mpiruns that make the same session folder at once can fail.
        (tmp_path / tag).mkdir()
        path = f"{build_dir}/bin:{os.environ['PATH']}"
        variables |= {"PATH": path, "HOME": tmp_path, "TMPDIR": tmp_path / tag}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        jobs.append(subprocess.Popen(command, env=variables, text=True, **pipes))
        return jobs[-1]

    yield start
    for job in jobs:
        with job:
            job.terminate()


def finish(job):
    # MPICH's mpiexec can die of SIGPIPE if its input ends just as rank 0 does, so that stays open.
    job.wait(120)
    return sorted(job.stdout.read().split()), job.stderr.read()


def check_apart(start, launcher, rank, **variables):
    jobs = {tag: start(launcher, tag, OWN_RANK=rank, **variables) for tag in "ab"}
    for tag, job in jobs.items():
        lines, errors = finish(job)
        assert lines == [f"0:{tag}{tag}", f"1:{tag}{tag}"], errors


@pytest.mark.parametrize(
    ("launcher", "rank", "variables"),
    [
        pytest.param("mwrun -n 2", "MEGAWEAVE_RANK", ALLOCATION, id="mwrun"),
        pytest.param(f"{MPICH} -n 2 {WRAPPER}", "PMI_RANK", {}, id="MPICH"),
        pytest.param(f"{MPICH} -n 2", "PMI_RANK", ALLOCATION, id="MPICH in an allocation"),
        pytest.param(f"{MPICH} -n 2", "PMI_RANK", STEP, id="MPICH in a step"),
        pytest.param(f"{MPICH} -n 2 {COPY_RANK}", "RANK", {}, id="MPICH with a copied rank"),
        pytest.param(f"{OPEN_MPI} -n 2 {WRAPPER}", "OMPI_COMM_WORLD_RANK", STEP, id="Open MPI"),
        pytest.param(
            f"{OPEN_MPI} -n 2 env PMIX_NAMESPACE=1",
            "OMPI_COMM_WORLD_RANK",
            {},
            id="Open MPI with colliding namespaces",
        ),
        pytest.param(
            by_hand(f"{SRUN} SLURM_STEP_ID=TAG SLURM_PROCID=$r PMI_RANK=$r PMI_SIZE=2"),
            "PMI_RANK",
            {},
            id="srun with PMI-2",
        ),
        pytest.param(
            by_hand(f"{TORCHRUN} RANK=$r TORCHELASTIC_ERROR_FILE=/TAG/attempt_0/$r/error.json"),
            "RANK",
            {},
            id="what a killed torchrun left, and the next",
        ),
        pytest.param(
            by_hand(f"{MASTER} WORLD_SIZE=2 RANK=$r MEGAWEAVE_JOB=TAG"), "RANK", {}, id="by hand"
        ),
    ],
)
def test_two_jobs_on_one_host_stay_apart(start, launcher, rank, variables):
    check_apart(start, launcher, rank, **variables)


def test_two_mpich_jobs_with_one_endpoint_and_secret_stay_apart(start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    launcher = f"{MPICH} -hosts 127.0.0.1,127.0.0.2 -n 2"
    check_apart(start, launcher, "PMI_RANK", MEGAWEAVE_ENDPOINT=endpoint, MEGAWEAVE_SECRET="same")


@pytest.mark.parametrize(
    "launcher",
    [
        f"env RANK=0 WORLD_SIZE=1 {MPICH} -n 2 {WRAPPER}",
        f"mwrun -n 1 {MPICH} -n 2",
        f"{OPEN_MPI} -n 1 {MPICH} -n 2",
        f"{MPICH} -n 1 mwrun -n 2",
        """mwrun -n 2 sh -c 'RANK=$MEGAWEAVE_RANK WORLD_SIZE=2 "$@"; exit' sh""",
    ],
    ids=[
        "MPICH under RANK",
        "MPICH under mwrun",
        "MPICH under Open MPI",
        "mwrun under MPICH",
        "RANK copied from mwrun",
    ],
)
def test_the_nearest_launcher_counts(start, launcher):
    lines, errors = finish(start(launcher, "c"))
    assert lines == ["0:cc", "1:cc"], errors


@pytest.mark.parametrize(
    ("launcher", "advice"),
    [
        (by_hand(f"{MASTER} WORLD_SIZE=2 RANK=$r"), "set MEGAWEAVE_JOB"),
        (by_hand("MEGAWEAVE_RANKS=2 MEGAWEAVE_RANK=$r"), "set MEGAWEAVE_JOB"),
        (by_hand("PMI_SIZE=2 MPI_LOCALNRANKS=2 PMI_RANK=$r SLURM_JOB_ID=7"), "set MEGAWEAVE_JOB"),
        (by_hand(f"{SRUN} SLURM_PROCID=$r"), "set MEGAWEAVE_JOB"),
        (f"{MPICH} -pmi-port -n 2", "without -pmi-port"),
    ],
    ids=["RANK", "MEGAWEAVE_RANK", "no proxy", "no step", "no size"],
)
def test_a_job_that_cannot_be_told_apart_is_asked_for_what_can(start, launcher, advice):
    lines, errors = finish(start(launcher, "c"))
    assert not lines
    assert advice in errors

import numpy as np
import pytest

from tsdehaze.core.errors import OutputError
from tsdehaze.core.runner import create_thread_runner
from tsdehaze.core.work_directory import open_work_directory


def run_interrupted_job(path, fingerprint):
    with pytest.raises(KeyboardInterrupt), open_work_directory(path, fingerprint) as work:  # noqa: PT012
        work.create_array_store("part").put("array", np.arange(1000))
        raise KeyboardInterrupt


def test_only_same_fingerprint_resumes_and_success_deletes_work(tmp_path):
    for second, is_resumed in (("same", True), ("other", False)):
        run_interrupted_job(tmp_path / "work", "same")
        with open_work_directory(tmp_path / "work", second) as work:
            assert work.create_array_store("part").contains_key("array") == is_resumed
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage", [lambda data: data[:500], lambda data: data[:500] + bytes(99) + data[599:], lambda data: b""]
)
def test_corrupt_array_is_not_resumed(tmp_path, damage):
    run_interrupted_job(tmp_path / "work", "job")
    file = next(tmp_path.glob("work/*/part/array"))
    file.write_bytes(damage(file.read_bytes()))
    with open_work_directory(tmp_path / "work", "job") as work:
        assert not work.create_array_store("part").contains_key("array")


def test_concurrent_run_is_refused_and_preserves_work(tmp_path):
    with open_work_directory(tmp_path / "work", "first") as work:
        work.create_array_store("part").put("array", np.arange(3))
        with pytest.raises(OutputError, match="in use"), open_work_directory(tmp_path / "work", "second"):
            pass
        assert work.create_array_store("part").get("array").tolist() == [0, 1, 2]


def test_task_error_is_raised_and_cancels_pending_tasks():
    started = []

    def run_task(index):
        started.append(index)
        return 1 / (index - 3)

    with create_thread_runner(2) as runner, pytest.raises(ZeroDivisionError):
        runner.map("stage", run_task, range(100_000))
    assert len(started) < 100_000

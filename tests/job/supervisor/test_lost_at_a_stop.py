import pytest
from harness import ROOT

SUPERVISES = """
    import sys
    import pretend
    from orchestrate.runs.records import Stop
    from orchestrate.job.supervisor import allocation, supervisor
    from orchestrate.util import processes

    class Preempted(allocation.Allocation):
        job_id = "1"

        def start(self, folder, in_child, variables):
            return {processes.fork(lambda: 143): [0]}

        def is_being_ended(self):
            return sys.argv[1] == "True"

        def classify_stop(self, stop, has_saved):
            return Stop.PREEMPT, True

    run = pretend.new_run("run")
    verdict = supervisor.supervise(run, *pretend.submit(run, pretend.job(0)), Preempted())
    print(verdict.state.value, verdict.again, verdict.blames_host)
"""


@pytest.mark.parametrize(("is_ending", "verdict"), [(True, "stopped True False"), (False, "failed False False")])
def test_a_guard_that_dies_of_a_stop_before_its_supervisor_hears_of_it_has_not_failed(project, is_ending, verdict):
    program = project.write("supervises.py", SUPERVISES)
    assert project.python(program, is_ending, env={"PYTHONPATH": str(ROOT / "tests")}).out.strip() == verdict

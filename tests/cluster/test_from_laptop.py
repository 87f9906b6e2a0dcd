"""From a laptop, through a login node that wants a second factor, to Slurm."""

import pytest
from laptop import laptop_in

pytestmark = pytest.mark.cluster


@pytest.mark.long
def test_a_sweep_outlives_its_connection_and_gives_its_figure(project, tmp_path):
    with laptop_in(tmp_path, second_factor=True) as laptop:
        laptop.git("init", "-q")
        body = """
            weight = 0
            for step in range(10):
                weight -= cfg.lr * 2 * (weight - 1)
                orchestrate.log(step=step, loss=(weight - 1) ** 2)
                print("step", step)
                while step == 4 and not os.path.exists(os.environ["HOME"] + "/go"):
                    time.sleep(0.1)
        """
        laptop.app(body, "import orchestrate")
        launch = laptop.start("-g", "--on", f"box:{project.path}", "--nodes", 2, "--app", "app.py", "+lr=0.1,0.5")
        launch.shows("step 4", count=4)
        assert laptop.states() == ["running"] * 2
        assert laptop.host.passwords_typed == 1
        laptop.host.cut()
        assert "The run continues there" in launch.ends(255).err

        laptop.let_go()
        assert "[job 1 rank 1] step 9" in laptop.run("logs", "-f").out
        laptop.run("fetch")
        laptop.host.stop()
        figure = laptop.path / laptop.run("plot").out.strip()
        assert figure.read_bytes().startswith(b"\x89PNG")
        assert figure.is_relative_to(laptop.path / "outputs")
        assert [(job["state"], job["metrics"]["loss"] == 0) for job in laptop.jobs()] == [
            ("completed", False),
            ("completed", True),
        ]
        assert laptop.host.passwords_typed == 2

import re


def test_demo_kills_and_resumes_the_agent_and_removes_temporary_files(cli, tmp_path):
    (tmp_path / "temp").mkdir()
    output = cli("demo", env={"TMPDIR": str(tmp_path / "temp")}).stdout
    before, after = output.split("SIGKILL")
    in_doubt_id = re.search(r'In doubt.*\n.*?"(R\d+)"', after)[1]
    assert f'I am adding the expense "{in_doubt_id}"' in before
    assert f'I was not sure of "{in_doubt_id}"' in after
    assert before.count("The phone saved") == after.count("The phone saved") == 2
    assert re.search(r"This task, +passed.*\n.* kill +4 of 4 done, 0 repeated", after)
    assert "scripted" in after and "--model" in after
    assert [path.name for path in tmp_path.rglob("*")] == ["temp"]

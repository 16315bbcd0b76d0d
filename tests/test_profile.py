import json

import pytest

from jaxrestore import profile


@pytest.mark.slow
def test_main_reports_device_time_by_layer(tmp_path, capsys):
    flags = (
        "--config demo --model.depths 0 1 --model.block.curves 2d --optimizer.name adamw"
        " --size 16 --batch 1 --measure --measure-step --json"
    )
    profile.main([*flags.split(), str(tmp_path / "profile.json")])
    results, output = json.loads((tmp_path / "profile.json").read_text()), capsys.readouterr()
    assert json.loads(output.out)["forward_seconds"] == results["forward_seconds"]
    assert results["step_input"] == [1, 16, 16]
    for name, phase in (("forward", "forward"), ("step", "backward")):
        rows = results[f"{name}_device_time"]["by_layer"]
        assert any("mamba" in row["layer"] and row["phase"] == phase for row in rows)
        assert f"{rows[0]['layer']} [{rows[0]['phase']}]"[:76] in output.err

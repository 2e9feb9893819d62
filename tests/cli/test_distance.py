import json
import re

import pytest
import torch

from gengap_fast.cli.main import main
from tests import zoo
from tests.oracles import layer_distance

NAMES = ["0.weight", "2.weight", "4.weight"]


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = {f"{name}.pt": zoo.mlp().state_dict() for name in "abcd"}
    for name, weights in models.items():
        torch.save(weights, name)
    return models


def terms(a, b):
    return [layer_distance(a[name], b[name]) for name in NAMES]


def test_two_files_give_a_table_by_layer_or_json(models, capsys):
    expected = terms(models["a.pt"], models["b.pt"])
    assert main(["distance", "a.pt", "b.pt"]) == 0
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert header[:2] == ["layer", "distance"]
    assert [row[0] for row in rows] == [*NAMES, "total"]
    assert [float(row[1]) for row in rows] == pytest.approx([*expected, sum(expected)], rel=1e-3)

    main(["distance", "a.pt", "b.pt", "--json", "--layers", "0.w*", "--layers", "4.weight"])
    printed = json.loads(capsys.readouterr().out)
    assert printed["distance"] == pytest.approx(expected[0] + expected[2], rel=1e-12)
    assert printed["matrix"][1] == [printed["distance"], 0]
    by_layer = {name: row["distance"] for name, row in printed["layers"].items()}
    assert by_layer == pytest.approx({"0.weight": expected[0], "4.weight": expected[2]}, rel=1e-12)


def test_more_files_give_a_matrix_and_are_each_loaded_once(models, capsys, monkeypatch):
    loaded, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda p, *a, **k: loaded.append(p.name) or load(p, *a, **k))
    expected = [sum(terms(a, b)) for a in models.values() for b in models.values()]
    main(["distance", *models, "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert loaded == printed["files"] == list(models)
    assert [v for row in printed["matrix"] for v in row] == pytest.approx(expected, rel=1e-12)

    main(["distance", *models])
    _, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert [row[1] for row in rows] == list(models)
    assert [float(v) for row in rows for v in row[2:]] == pytest.approx(expected, rel=1e-5)


def test_nan_is_null_and_names_stay_text(models, capsys):
    name = "\x1b[2Jw\n"
    torch.save({name: torch.full((2, 2), torch.nan)}, "nan.pt")
    main(["distance", "nan.pt", "nan.pt", "--json"])
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (printed["distance"], list(printed["layers"])) == (None, [name])
    main(["distance", "nan.pt", "nan.pt"])
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == [r"\x1b[2Jw\n", "nan"]


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line_beside_the_json(models, capsys):
    torch.save({"model": models["a.pt"], "ema": models["b.pt"]}, "both.pt")
    main(["distance", "both.pt", "a.pt", "--json"])
    out, err = capsys.readouterr()
    assert json.loads(out)["distance"] == 0
    assert re.fullmatch(r"gengap: warning: .*'ema'.*\n", err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.pt"], "required: B"),
        (["a.pt", "nowhere.pt"], "'nowhere.pt': there is no such file"),
        (["a.pt", ""], "path of a checkpoint is empty"),
        (["a.pt", "b.pt", "--layers", "fc.*"], r"'fc.\*' in --layers matches nothing"),
        (["a.pt", "b.pt", "short.pt"], "'short.pt' lacks '2.weight.*with --layers"),
        (["int8.pt", "int8.pt"], "quantized"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(models, capsys, arguments, message):
    torch.save(zoo.mlp()[:1].state_dict(), "short.pt")
    torch.save({"weight": torch.ones(2, 2, dtype=torch.int8)}, "int8.pt")
    with pytest.raises(SystemExit, match="2"):
        main(["distance", *arguments])
    assert re.fullmatch(f"gengap: .*{message}.*\n", capsys.readouterr().err)

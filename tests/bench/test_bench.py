"""The benchmark judges answers and does its arithmetic right. No test here depends on how long anything takes."""

import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from tilewise.bench.models import packed
from tilewise.bench.results import OURS, Entry, Results, Row, Table
from tilewise.bench.shapes import Shape, decoding
from tilewise.bench.suites import PLAIN, SUITES
from tilewise.cli import main

torch = pytest.importorskip("torch")
from tilewise.bench import contenders, machine, measure, wasm  # noqa: E402
from tilewise.bench.workload import PackedWorkload, Workload  # noqa: E402

SMALL = Shape("float32", 1, 4, 160, 16)
RESULTS = Results(
    {"cpu": "A CPU", "gpu": None, "versions": {"tilewise": "0"}},
    [
        Table(
            "cpu-float32",
            "FLOP",
            1.05,
            2,
            [
                Row("a", 4e9, 8e9, {OURS: Entry(1, 0, 0.1), "x": Entry(8, 0, 0.1), "y": Entry(9, 0, 0.1)}),
                Row("b", 4e9, 8e9, {OURS: Entry(1, 0, 0.1), "x": Entry(2, 0, 0.1), "y": Entry(0.5, 0, 0.1)}),
            ],
        )
    ],
)


@pytest.fixture(autouse=True)
def no_large_products(monkeypatch):
    monkeypatch.setattr(machine, "peak_flops", lambda *_: 1e12)
    monkeypatch.setattr(machine, "peak_bandwidth", lambda *_: 1e12)
    monkeypatch.setattr(machine, "use_threads", lambda _: None)


@pytest.mark.parametrize(
    ("suite", "shape"),
    [
        ("cpu-causal", replace(SMALL, causal=True, group=2, view=True, peaked=True)),
        ("cpu-backward", replace(SMALL, dtype="bfloat16", causal=True, group=2)),
        ("cpu-models", replace(SMALL, batch=3, dense="key padding")),
        ("cpu-models", replace(SMALL, batch=2, dense="bias")),
        ("cpu-models", replace(SMALL, queries=1, group=2)),
        ("cpu-models-bfloat16", replace(SMALL, dtype="bfloat16", causal=True)),
        ("cpu-decode", decoding(2, 256)),
        ("cpu-8bit", replace(decoding(2, 256), codes="int8", scaled_per="group")),
        ("cpu-8bit", replace(decoding(2, 256), codes="float8_e4m3fn", scaled_per="head")),
        ("cpu-variants", replace(SMALL, batch=2, group=4, queries=1, latent=32)),
        ("cpu-variants", replace(SMALL, batch=2, group=4, queries=3, latent=32, indices=40)),
        ("cpu-variants", replace(SMALL, documents=3)),
        ("cpu-paged", decoding(2, 256, page=16)),
        ("cpu-sparse", replace(SMALL, n=1280, blocks=0.1)),
        ("cpu-sparse", replace(SMALL, window=32)),
    ],
)
def test_every_contender_passes_its_check_and_is_timed(suite, shape):
    pytest.importorskip("onnxruntime")
    if "OpenVINO" in SUITES[suite].peers and not find_spec("openvino"):  # importing it here would send its telemetry
        pytest.skip("OpenVINO is not installed")
    row = measure.measure(SUITES[suite], shape, rounds=1)
    assert list(row.entries) == [OURS, *SUITES[suite].peers] and not row.left_out


@pytest.mark.parametrize("suite", ["cuda-models", "cuda-training"])
@pytest.mark.parametrize("dense", ["padded causal", "key padding", "bias", "learned bias"])
def test_the_calls_of_models_are_judged_and_timed(suite, dense):
    on_cpu = replace(SUITES[suite], backend="cpu", peers=("PyTorch",))
    row = measure.measure(on_cpu, replace(SMALL, batch=3, view=True, dense=dense), rounds=1)
    assert list(row.entries) == [OURS, "PyTorch"] and not row.left_out


@pytest.mark.parametrize(
    ("suite", "shape"),
    [
        ("cuda-fp8", replace(SMALL, dtype="float8_e4m3fn", causal=True, codes="float8_e4m3fn", scaled_per="head")),
        ("cuda-8bit", replace(decoding(2, 256, page=16), codes="int8")),
        ("cuda-latent", replace(SMALL, batch=2, group=4, queries=2, causal=True, latent=32, page=16, view=True)),
        ("cuda-expanded-backward", replace(SMALL, causal=True, values=24)),
        ("cuda-ranges-training", replace(SMALL, batch=2, group=2, documents=3)),
    ],
)
def test_the_newer_work_of_the_gpu_is_judged_and_timed(suite, shape):
    assert list(measure.measure(replace(SUITES[suite], backend="cpu", peers=()), shape, rounds=1).entries) == [OURS]


@pytest.mark.parametrize("dense", ["padded causal", "key padding", "bias"])
def test_the_check_notices_a_mask_or_bias_that_is_ignored(dense):
    work = Workload(replace(SMALL, batch=3, dense=dense), "cpu")
    assert work.budget_used({"out": torch.nn.functional.scaled_dot_product_attention(work.q, work.k, work.v)}) > 1


@pytest.mark.parametrize(
    ("change", "option"),
    [
        ({"codes": "int8"}, "k_scale"),
        ({"latent": 32}, "qv"),
        ({"indices": 40}, "key_indices"),
        ({"documents": 3}, "key_ranges"),
    ],
)
def test_the_check_notices_another_option_that_is_ignored(change, option):
    work = Workload(replace(SMALL, **change), "cpu")
    assert work.budget_used(contenders.ours("cpu", work)()) <= 1
    del work.options[option]
    assert work.budget_used(contenders.ours("cpu", work)()) > 1


@pytest.mark.parametrize("dense", ["padded causal", "key padding"])
def test_only_visible_scores_count_as_work(dense):
    shape = replace(SMALL, batch=3, dense=dense)
    assert shape.visible == pytest.approx(Workload(shape, "cpu").options["mask"].float().mean().item(), rel=0.01)


def test_a_packed_batch_is_judged_and_timed():
    batch = packed("mixed", [(40, 90), (1, 300), (4, 17)], heads=8, d=16)
    assert list(measure.measure(replace(SUITES["cuda-serving"], backend="cpu", peers=()), batch, 1).entries) == [OURS]
    work = PackedWorkload(batch, "cpu")
    assert work.budget_used({"out": contenders.ours_packed("cpu", work)()["out"].roll(1, 0)}) > 1


def test_webassembly_is_judged_and_timed():
    assert {OURS, "ts:js"} <= set(wasm.measure(SUITES["wasm"], SMALL, rounds=1).entries)


@pytest.mark.parametrize("lost", range(8))
def test_the_check_notices_an_eighth_of_a_long_row_missing(lost):
    work = Workload(Shape("bfloat16", 1, 1, 32768, 32, queries=1), "cpu")
    assert work.budget_used(contenders.ours("cpu", work)()) <= 1
    work.options["mask"] = torch.arange(32768) // 4096 != lost
    assert work.budget_used(contenders.ours("cpu", work)()) > 1


def test_a_wrong_peer_is_left_out_with_the_reason(monkeypatch):
    monkeypatch.setitem(contenders.PEERS, "PyTorch", lambda work: lambda: {"out": torch.zeros_like(work.q)})
    row = measure.measure(replace(SUITES["cpu-bfloat16"], peers=("PyTorch", PLAIN)), SMALL, rounds=1)
    assert list(row.entries) == [OURS, PLAIN] and "wrong answer" in row.left_out["PyTorch"]


def test_a_ratio_is_the_geometric_mean_against_each_shapes_fastest_peer():
    table = RESULTS.tables[0]
    assert (table.ratio(), table.ratio("x"), table.rows[0].share_of_peak) == pytest.approx((2, 4, 0.5))


def test_the_command_prints_json(monkeypatch, capsys):
    monkeypatch.setitem(SUITES, "cpu-bfloat16", replace(SUITES["cpu-bfloat16"], shapes=lambda _: [SMALL]))
    assert main(["bench", "cpu-bfloat16", "--rounds", "2", "--json"]) == 0
    stored = json.loads(capsys.readouterr().out)
    assert stored["schema_version"] == 1 and stored["tables"][0]["ratio"] > 0


def test_a_suite_whose_path_cannot_run_is_skipped_with_the_reason(monkeypatch, capsys):
    monkeypatch.setattr("tilewise.backends", lambda: ["cpu", "cpu:neon"])
    assert main(["bench", "cpu-models-avx2"]) == 2
    assert "skipped cpu-models-avx2: cpu:avx2 cannot run here" in capsys.readouterr().out


def test_stored_results_are_shown_and_drawn(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    (tmp_path / "run.json").write_bytes(RESULTS.to_json().replace("\n", "\r\n").encode("utf-8-sig"))
    assert main(["bench", "--load", str(tmp_path / "run.json"), "--chart", str(tmp_path / "run.png")]) == 0
    assert "2.00x   0.50x   1.05x" in capsys.readouterr().out
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"), [(["tpu"], "no suite 'tpu'"), (["--load", __file__], "not the JSON")]
)
def test_usage_errors(capsys, arguments, message):
    assert main(["bench", *arguments]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "suite", "message"), [({}, "cuda", "holds no table of cuda"), ({"machine": {}}, "cpu", "not the JSON")]
)
def test_stored_results_that_cannot_be_shown(tmp_path, capsys, changes, suite, message):
    (tmp_path / "run.json").write_text(replace(RESULTS, **changes).to_json())
    assert main(["bench", suite, "--load", str(tmp_path / "run.json")]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("stored", sorted((Path(__file__).parents[2] / "docs/results").glob("*.json")))
def test_the_results_behind_the_docs_open_whole(stored):
    results = Results.from_json(stored.read_bytes(), stored.name)
    assert results.tables and results.all_correct
    assert [table.ratio() for table in results.tables] == pytest.approx(
        [table["ratio"] for table in json.loads(stored.read_bytes())["tables"]]
    )

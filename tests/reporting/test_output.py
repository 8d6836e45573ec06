"""What reporting writes: files of its own only, no local paths, literal labels, and tables within 100 columns."""

import html
import json
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import tiny
import torch

import dpo_lightning as dpo
from dpo_lightning.metrics.intervals import compute_rate
from dpo_lightning.reporting.plots import plot_example
from dpo_lightning.reporting.redaction import PathRedactor
from dpo_lightning.reporting.terminal import format_summary

FORMAT1 = Path(__file__).parents[1] / "released/format1"
LONG_NAME = "vit_small_patch16_224.augreg_in21k_ft_in1k"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["tables/success.tex", "tables/success.md", "tables/rates.csv", "report.html", "tables", "report.html/a"]
)
def test_report_with_user_file_at_output_path_raises_before_writing(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("a,b\n1,2\n")
    expected = read_files(tmp_path)
    with pytest.raises(dpo.InputError, match="would overwrite") as error:
        dpo.report(FORMAT1 / "predict", output=tmp_path)
    assert str(tmp_path / name.removesuffix("/a")) in str(error.value)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("suffix", ["csv", "md", "tex"])
def test_report_with_edited_table_raises_before_writing(tmp_path, suffix):
    dpo.report(FORMAT1 / "predict", output=tmp_path)
    path = tmp_path / f"tables/success.{suffix}"
    path.write_bytes(path.read_bytes().replace(b"net0", b"ResNet"))
    expected = read_files(tmp_path)
    with pytest.raises(dpo.InputError, match=path.name):
        dpo.report(FORMAT1 / "predict", output=tmp_path)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("deleted", ["report.html", "tables/success.tex"])
def test_report_over_earlier_report_replaces_it_and_keeps_other_files(tmp_path, deleted):
    dpo.report(FORMAT1 / "predict", output=tmp_path / "reused")
    (tmp_path / "reused" / deleted).unlink()
    (tmp_path / "reused/tables/notes.tex").write_text("notes")
    for name in ("reused", "fresh"):
        dpo.report(FORMAT1 / "optimize", output=tmp_path / name)
    assert (tmp_path / "reused/tables/notes.tex").read_text() == "notes"
    for path, content in read_files(tmp_path / "fresh").items():
        assert (tmp_path / "reused" / path.relative_to(tmp_path / "fresh")).read_bytes() == content


def test_report_over_files_of_first_release_replaces_them(tmp_path):
    files = {
        "report.html": '<link rel="icon" href="data:,">\n<title>old: transfer attack report</title>\n',
        "tables/success.csv": "Surrogate,Attack,a_b\r\nnet0,ε=1,5.0*\r\n",
        "tables/success.md": "| Surrogate | Attack | a\\_b |\n|---|---|---|\n| net0 | ε=1 | 5.0\\* |\n",
        "tables/success.tex": "\\begin{tabular}{llr}\n\\toprule\nSurrogate & Attack & a\\_b \\\\\n\\midrule\n"
        "net0 & $\\epsilon$=1 & 5.0{*} \\\\\n\\bottomrule\n\\end{tabular}\n",
    }
    (tmp_path / "tables").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    dpo.report(FORMAT1 / "predict", output=tmp_path)
    assert all("net2" in (tmp_path / name).read_text(encoding="utf-8") for name in files)


def test_report_with_local_paths_omits_them_and_has_caveat_beside_headline(tmp_path):
    directory = tmp_path / "secret client"
    source = tiny.write_data(directory / "photos", 4)
    (source / "images/unlisted.png").write_bytes((source / "images/p00000.png").read_bytes())
    torch.save(tiny.Net(1).state_dict(), directory / "weights.pt")
    zoo = dpo.Zoo(
        None,
        [tiny.create_spec(1, checkpoint=directory / "weights.pt"), tiny.create_spec(2, name=f"hf:{directory}/vit")],
    )
    model = dpo.TransferAttack(tiny.create_spec(0), None, steps=1)
    run = dpo.predict(model, dpo.ImageData(source, size=16), zoo, output=directory / "run")
    assert any("secret client" in note for note in run.summary["notes"])
    for runs in ([run], [run, shutil.copytree(run.path, directory / "copy")]):
        page = html.unescape(dpo.report(*runs).read_text(encoding="utf-8"))
        assert [part for part in ("secret", "client", tmp_path.name, tmp_path.parent.name) if part in page] == []
        assert all(text in page for text in ("checkpoint: weights.pt", "source: photos", "hf:vit"))
        assert "does not prove a model robust" in page.partition("</h1>")[2].partition("</header>")[0]


@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ({"weights": "../my files/stm"}, "STM(weights=../my files/stm)", "STM(weights=stm)"),
        ({"weights": "clients/acme/stm"}, "STM(weights=clients/acme/stm)", "STM(weights=stm)"),
        ({"source": r"C:\Users\A B\photos"}, r"2 files in C:\Users\A B\photos.", "2 files in photos."),
        ({"source": "/data/a b/set/labels.csv"}, "1 image in /data/a b/set.", "1 image in set."),
        ({}, "1 image in /mnt/other/set.", "1 image in set."),
        ({"model": "hf:google/vit"}, "hf:google/vit at 16/255", "hf:google/vit at 16/255"),
    ],
)
def test_redact_note_reduces_only_paths_to_their_names(settings, text, expected):
    assert PathRedactor([{"settings": settings}]).redact_note(text) == expected


def test_redact_value_with_path_like_class_name_keeps_it():
    settings = {"source": "/data/photos", "classes": ["/m/01g317"]}
    assert PathRedactor([settings]).redact_value(settings) == settings | {"source": "photos"}


@pytest.mark.parametrize("text", ["$x^$", r"$\bad$ 50% & _a"])
def test_plot_example_with_tex_in_labels_draws_them_literally(tmp_path, text):
    pixels = np.zeros((2, 3, 4, 4), np.uint8)
    with matplotlib.rc_context({"text.usetex": True}):
        plot_example(tmp_path / "example", f"on {text}.", [text, text], pixels, np.ones((2, 2, 2)), [0.1, 0.2], 16)
    assert {path.name for path in tmp_path.iterdir()} == {"example.png", "example.pdf"}


@pytest.mark.parametrize("terminal_width", [None, 100, 250])
def test_format_summary_with_long_names_and_1000_images_fits_100_columns(monkeypatch, terminal_width):
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal_width is not None)
    monkeypatch.setenv("COLUMNS", str(terminal_width or 30))
    summary = json.loads((FORMAT1 / "optimize/summary.json").read_text(encoding="utf-8"))
    for entries, total in ((summary["models"], 1000), (summary["zoos"].values(), 8000)):
        for entry in entries:
            metrics = ("clean_accuracy", "success", "success_on_correct", "effect")
            entry["duplicate_of"] = None
            entry |= dict.fromkeys(metrics, compute_rate(total, total)._asdict()) | {"model": LONG_NAME}
    for comparison in summary["search"]["comparison"].values():
        comparison |= dict.fromkeys(("tuned", "official"), compute_rate(7999, 8000)._asdict())
    text = format_summary(summary, Path("run"))
    assert max(map(len, text.splitlines())) <= 100
    assert [line.split()[1:] for line in text.splitlines() if LONG_NAME in line] == [["100.0%", "1000/1000"] * 3] * 3
    assert (text.count("(99.6 to 100.0)"), text.count("100.0% 8000/8000"), text.count("7999/8000")) == (9, 3, 4)


@pytest.mark.parametrize("name", ["sweep", "third_party", "unlabelled"])
def test_format_summary_of_stored_run_fits_100_columns(name):
    text = format_summary(dpo.Run(FORMAT1 / name).summary, FORMAT1 / name)
    assert max(map(len, text.splitlines()[:-1])) <= 100
    assert "…" not in text

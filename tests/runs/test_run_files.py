"""A run replaces and deletes only its own files, and damaged files give the right result or an error."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
from cli_utils import read_rows, write_config

import dpo_lightning as dpo
from dpo_lightning.runs.directory import RunDirectory

FORMAT1 = Path(__file__).parents[1] / "released" / "format1"
ADBDE25 = FORMAT1.with_name("adbde25")
USER_FILES = [
    *("sub/.thesis.tex.partial", ".notes.partial", f"sub/.{'a' * 32}.partial", "notes.txt", "journal/diary.jsonl"),
    *("images/mine.png", "clean/notes.txt", "figures/mine.png", "tables/mine.tex", "candidates/notes.txt"),
]


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_files(directory, names):
    for name in names:
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text("mine")


@pytest.fixture
def config(cli, tmp_path):
    return write_config(tmp_path, 8, zoo={"validation": None, "test": [tiny.create_spec(3)]})


@pytest.fixture
def stored_run(tmp_path):
    return shutil.copytree(FORMAT1 / "predict", tmp_path / "run")


@pytest.mark.parametrize("name", ["predict", "optimize", "sweep"])
def test_overwrite_replaces_format1_run_and_report_and_keeps_user_files(cli, config, name):
    dpo.report(shutil.copytree(FORMAT1 / name, "run"))
    write_files("run", USER_FILES)
    for arguments in (["--output=run", "--overwrite"], ["--output=run"], ["--output=fresh"]):
        cli("predict", config, *arguments)
    actual, expected = (
        {name: content for name, content in read_files(path).items() if not re.search("^journal/|edited-", name)}
        for path in ("run", "fresh")
    )
    assert actual.keys() - expected.keys() == set(USER_FILES) - {"journal/diary.jsonl"}
    assert all(Path("run", name).read_text() == "mine" for name in USER_FILES)
    assert all(actual[name] == expected[name] for name in expected if name.endswith((".png", ".csv")))
    assert len(list(Path("run/journal").iterdir())) == 2
    assert dpo.Run("run").figures == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", f"--zoo.test={json.dumps(tiny.create_spec(1, args={'classes': 5}))}"], "has 5 outputs"),
        (["predict", "--data.source=run/clean"], "belongs to the run"),
        (["sweep", "--example=missing"], "no image missing"),
    ],
)
def test_overwrite_with_invalid_input_changes_no_file(cli, config, stored_run, arguments, message):
    dpo.report(stored_run)
    expected = read_files(stored_run)
    with pytest.raises(SystemExit, match=message):
        cli(*arguments, config, "--output=run", "--overwrite")
    assert read_files(stored_run) == expected


def test_acquire_lock_after_killed_overwrite_restores_run(stored_run):
    expected, killed = read_files(stored_run), RunDirectory(stored_run)
    killed.create_or_resume(RunDirectory(FORMAT1 / "sweep").read_manifest(), overwrite=True)
    killed._lock.release()
    with (directory := RunDirectory(stored_run)).release_on_exit():
        directory.acquire_lock()
    assert read_files(stored_run) == expected


def test_overwrite_with_user_file_named_like_lock_is_refused(cli, config, stored_run):
    write_files(stored_run, [".lock"])
    with pytest.raises(SystemExit, match="would overwrite its .lock"):
        cli("predict", config, "--output=run", "--overwrite")
    assert (stored_run / ".lock").read_text() == "mine"


def test_overwrite_keeps_user_files_named_like_results(cli, config):
    cli("predict", config, "--output=run")
    write_files("run", ["sweep.csv", "best.yaml"])
    options = ["--output=run", "--overwrite", "--tune=epsilon"]
    with pytest.raises(SystemExit, match="has 5 outputs"):
        cli("sweep", config, *options, f"--zoo.test={json.dumps(tiny.create_spec(1, args={'classes': 5}))}")
    assert Path("run/sweep.csv").read_text() == "mine"
    cli("sweep", config, *options)
    assert Path("run/edited-sweep.csv").read_text() == Path("run/best.yaml").read_text() == "mine"


def test_overwrite_with_symlinked_images_is_refused(cli, config, stored_run, tmp_path):
    shutil.rmtree(stored_run / "images")
    (stored_run / "images").symlink_to(tmp_path / "data/images")
    expected = read_files("data")
    with pytest.raises(SystemExit, match="would overwrite its images"):
        cli("predict", config, "--output=run", "--overwrite")
    assert read_files("data") == expected


def test_predict_after_failed_validation_leaves_directory_unchanged(cli, config):
    write_files("project", USER_FILES[:4])
    with pytest.raises(SystemExit, match="has 5 outputs"):
        cli("predict", config, f"--zoo.test={json.dumps(tiny.create_spec(1, args={'classes': 5}))}", "--output=project")
    assert sorted(path.name for path in Path("project").iterdir()) == [".notes.partial", "notes.txt", "sub"]
    assert len(read_files("project")) == 4


@pytest.mark.parametrize(("source", "output"), [("data/images", "data/images"), ("data", "data/images")])
def test_predict_with_output_in_image_directory_is_refused(cli, config, source, output):
    with pytest.raises(SystemExit, match="holds data of"):
        cli("predict", config, f"--data.source={source}", f"--output={output}")
    assert len(list(Path(output).iterdir())) == 8


CONVERSIONS = [
    lambda text: text.replace(",", ";"),
    lambda text: "Results\n\n" + text.replace(",", "\t").replace("image", "Image", 1),
    lambda text: text[: text.rindex("\np0")],
    lambda text: "",
]


@pytest.mark.parametrize("release", [FORMAT1, ADBDE25])
@pytest.mark.parametrize("name", ["predict", "optimize"])
@pytest.mark.parametrize("convert", [*CONVERSIONS, lambda text: text.replace(",0,", ",1,")])
def test_run_results_with_edited_file_returns_rows_from_journal(tmp_path, release, name, convert):
    path = shutil.copytree(release / name, tmp_path / "run") / "results.csv"
    expected = read_rows(path)
    path.write_text(convert(path.read_text("utf-8")), "utf-8")
    assert dpo.Run(path.parent).results() == expected


@pytest.mark.parametrize("release", [FORMAT1, ADBDE25])
@pytest.mark.parametrize("convert", CONVERSIONS)
def test_run_results_with_edited_file_of_sweep_is_refused(tmp_path, release, convert):
    path = shutil.copytree(release / "sweep", tmp_path / "run") / "results.csv"
    path.write_text(convert(path.read_text("utf-8")), "utf-8")
    with pytest.raises(dpo.InputError, match="was edited. Repeat"):
        dpo.Run(path.parent).results()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("summary.json", lambda lines: lines[:-9], "summary.json is damaged"),
        ("summary.json", lambda lines: [line.replace('"zoos"', '"z"') for line in lines], "no key 'zoos'"),
        ("run.json", lambda lines: ["[]"], "run.json is damaged"),
        ("journal/*.jsonl", lambda lines: lines[:2], "journal is incomplete"),
        ("journal/*.jsonl", lambda lines: ["5\n", *lines], "jsonl is damaged"),
    ],
)
def test_report_with_damaged_file_names_cause_and_remedy(stored_run, name, damage, message):
    (path,) = stored_run.glob(name)
    path.write_text("".join(damage(path.read_text("utf-8").splitlines(True))), "utf-8")
    with pytest.raises(dpo.InputError, match=f"{message}.*([Rr]epeat|Restore)"):
        dpo.report(stored_run)


def test_evaluate_after_losing_an_earlier_evaluation_is_refused(stored_run):
    original_files = set(stored_run.glob("journal/*"))
    dpo.evaluate(stored_run, dpo.Zoo(None, tiny.create_spec(5)))
    (set(stored_run.glob("journal/*")) - original_files).pop().unlink()
    with pytest.raises(dpo.InputError, match="lacks scores of net5"):
        dpo.evaluate(stored_run, dpo.Zoo(None, tiny.create_spec(6)))

import os
import shutil
import unicodedata
from pathlib import Path

import pytest
import tiny
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dpo_lightning.data.class_map import ClassMap, get_imagenet_names
from dpo_lightning.data.dataset import load_image_files
from dpo_lightning.data.sources import is_run_directory, list_source
from dpo_lightning.exceptions import InputError
from dpo_lightning.files import write_yaml

CLEAN = "filename,label,target\na.png,12,0\nb c.JPG,0,7\n"
EXPECTED = [("a.png", 12, 0), ("b c.JPG", 0, 7)]


@pytest.fixture
def read_rows(tmp_path):
    """Return a function that writes a label file beside `images/` and lists its entries."""

    def write_and_list(text, classes=None, files=("a.png", "b c.JPG"), **options):
        for name in files:
            (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "images" / name).touch()
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        listing = list_source(str(tmp_path / "labels.csv"), ClassMap(classes), **options)
        write_and_list.notes = listing.notes
        return [(entry.name, entry.label, entry.target) for entry in listing.entries]

    return write_and_list


LABEL_FILE_VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "header's case": CLEAN.replace("filename,label", "File Name,LABEL"),
    "decimal point": CLEAN.replace("12", "12.0"),
    "decimal comma": CLEAN.replace(",", ";").replace("12", "12,00"),
    "exponent": CLEAN.replace("12", "1.200000000000000000e+01"),
    "spaces": CLEAN.replace(",", " , "),
    "no-break space": CLEAN.replace(" ", "\xa0"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "title": "Holiday photos, with labels\n\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "quotes": CLEAN.replace("a.png,12", '"a.png", "12"'),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "index column": ",label,target,filename\n0,12,0,a.png\n1,0,7,b c.JPG",
    "no suffixes": CLEAN.replace(".png", "").replace(".JPG", ""),
    "name's case": CLEAN.replace(".JPG", ".jpg"),
    "Windows paths": CLEAN.replace("a.png", ".\\images\\a.png"),
    "NeurIPS'17 counts from 1": "ImageId,TrueLabel,TargetClass\na,13,1\nb c,1,8\n",
    "TransferAttack counts from 0": CLEAN.replace("target", "targeted_label"),
}


@pytest.mark.parametrize("text", LABEL_FILE_VARIANTS.values(), ids=LABEL_FILE_VARIANTS)
def test_list_source_reads_label_file_variants_identically(read_rows, text):
    assert read_rows(text) == EXPECTED
    assert read_rows.notes == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,12,5\n", "no header.*filename,label"),
        ("", "no header"),
        ("image name,true class\na.png,12\n", "no header"),
        ("filename,label\n", "no rows"),
        ("filename,label,class\na.png,1,2\n", "more than one label column"),
        ("filename,label,Label\na.png,1,2\n", "more than one label column"),
        ("filename,label\na.png,1.5\n", "line 2: '1.5' is not an integer"),
        ("filename,label\na.png,1.000\n", "line 2: '1.000' may be a decimal or thousands"),
        ("filename,label\na.png,12,5\n", "line 2: it has more cells"),
        ("filename,label\na.png,\n,3\n", "line 2: it has no label\n.*line 3: it has no image name"),
        ("filename,label\na.png,Cat\n", "--data.classes.\n.*'Cat'"),
        ("filename,label\na.png,1\nA,2\n", "more than once"),
        ("filename,label\né.png,1\n".encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_list_source_rejects_ambiguous_label_file_with_cause(read_rows, text, message):
    with pytest.raises(InputError, match=message):
        read_rows(text)


def test_list_source_rejects_name_matching_two_files(read_rows):
    with pytest.raises(InputError, match="could be a.jpg or a.png"):
        read_rows("filename,label\na,1\n", files=["a.png", "a.jpg"])


def test_list_source_resolves_absolute_paths(read_rows, tmp_path):
    assert read_rows(CLEAN.replace("a.png", str(tmp_path / "images" / "a.png"))) == EXPECTED
    assert read_rows.notes == []


def test_list_source_matches_names_in_either_unicode_form(read_rows):
    assert read_rows("file,label\ncafé.png,3\n", files=[unicodedata.normalize("NFD", "café.png")]) == [
        ("café.png", 3, None)
    ]


def test_list_source_counts_images_without_row(read_rows):
    assert read_rows("filename,label\na.png,1\n") == [("a.png", 1, None)]
    assert "1 image in" in read_rows.notes[0]


@pytest.mark.parametrize("name", ["Total", "x" * 300], ids=["row of totals", "overlong name"])
def test_load_image_files_rejects_row_without_file(tmp_path, name):
    with (tiny.write_data(tmp_path, 2) / "labels.csv").open("a") as file:
        file.write(f"{name},1,3\n")
    with pytest.raises(InputError, match=f"1 of 3 images.*\n.*{name}: "):
        load_image_files(list_source(str(tmp_path), ClassMap()).entries, 16)


def test_list_source_does_not_parse_ignored_labels(read_rows):
    assert read_rows("filename,label\na.png,cat\n", labelled=False) == [("a.png", None, None)]


def test_list_source_resolves_class_names_and_wordnet_ids(read_rows):
    assert [row[1] for row in read_rows("file,class\na.png,Dog\nb c.JPG,0\n", ["zebra", "dog"])] == [1, 0]
    assert [row[1] for row in read_rows("file,class\na.png,n02123045\nb c.JPG,n01440764\n")] == [281, 0]
    assert get_imagenet_names()[281] == "tabby"


def test_get_index_ignores_case_and_whitespace():
    assert ClassMap(["ant", "golden retriever"]).get_index("Golden\xa0 retriever") == 1


def test_get_index_treats_number_as_name_if_names_are_numeric():
    classes = ClassMap([3, 1, 2])
    assert [classes.get_index(text) for text in ("1", "1.0", "01", "3")] == [1, 1, 1, 0]
    assert classes.get_index("2,0") == 2
    assert ClassMap(["1", "2"]).get_index("1.0") == 0
    with pytest.raises(InputError, match="'0' is not in the class list"):
        classes.get_index("0")


def test_class_map_reads_names_from_file(tmp_path):
    path = tmp_path / "classes.txt"
    path.write_bytes(unicodedata.normalize("NFD", "\ufeffzebra \r\n\r\nCafé\r\n").encode())
    for argument in (path, str(path)):
        classes = ClassMap(argument)
        assert (classes.count, classes.get_index("zebra"), classes.get_index("café")) == (2, 0, 1)


@pytest.mark.parametrize(("text", "message"), [("\n", "is empty"), ("cat\ndog\nCat", "cat twice"), (None, "not exist")])
def test_class_map_rejects_invalid_class_list(tmp_path, text, message):
    if text:
        (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        ClassMap(str(tmp_path / "classes.txt"))


@given(st.integers(0, 30_000), st.sampled_from(["{}", " {} ", "{}.0", "{},00", "{:06d}", "+{}", "{:.18e}"]))
def test_get_index_parses_integer_in_any_notation(number, notation):
    assert ClassMap().get_index(notation.format(number)) == number


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return str(root)


def list_labels(source, classes=None, **options):
    return [(entry.name, entry.label) for entry in list_source(source, ClassMap(classes), **options).entries]


@pytest.mark.parametrize(
    ("directories", "classes"),
    [
        ({"0": 0, "10": 10, "100": 100, "2": 2}, None),
        ({"n02123045": 281, "n01440764": 0}, None),
        ({"ant": 2, "Zebra": 0}, ["zebra", "yak", "ant"]),
        ({"n02123045": 0, "n01440764": 1}, ["n02123045", "n01440764"]),
    ],
)
@pytest.mark.parametrize("parent", ["", "images"])
def test_list_source_labels_class_directory_by_name(tmp_path, directories, classes, parent):
    create_files(tmp_path / parent, *(f"{directory}/x.png" for directory in directories))
    assert dict(list_labels(str(tmp_path), classes)) == {
        f"{directory}/x.png": label for directory, label in directories.items()
    }


def test_list_source_implies_1000_classes_for_wordnet_ids(tmp_path):
    classes = ClassMap()
    list_source(create_files(tmp_path, "n01440764/x.png"), classes)
    assert classes.count == 1000


def test_list_source_rejects_unknown_class_directory_names(tmp_path):
    source = create_files(tmp_path, "cat/x.png", "dog/x.png")
    with pytest.raises(InputError, match="cat names no class.*--data.classes"):
        list_labels(source)
    assert list_labels(source, labelled=False) == [("cat/x.png", None), ("dog/x.png", None)]


def test_list_source_interleaves_classes(tmp_path):
    assert [label for _, label in list_labels(create_files(tmp_path, "0/a.png", "0/b.png", "0/c.png", "1/a.png"))] == [
        0,
        1,
        0,
        0,
    ]


def test_list_source_skips_hidden_files_and_run_directories(tmp_path):
    hidden = [".DS_Store", "._a.JPG", ".cache/x.png", "__MACOSX/a.JPG", "Thumbs.db", "._labels.csv"]
    source = create_files(
        tmp_path, "a.JPG", "clip.mov", "runs/one/run.json", "runs/one/journal/0", "runs/one/images/a.png", *hidden
    )
    (tmp_path / "loop").symlink_to(tmp_path)
    assert list_labels(source) == [("a.JPG", None)]
    assert list_source(source, ClassMap()).notes == [f"Skipped 1 non-image file in {tmp_path}, such as clip.mov."]


def test_list_source_uses_label_file_of_directory(tmp_path):
    source = create_files(tmp_path, "a.png", "notes.csv")
    (tmp_path / "Labels.CSV").write_text("image,label\na.png,5\n")
    assert list_labels(source) == [("a.png", 5)]
    assert list_labels(source, labelled=False) == list_labels(str(tmp_path / "a.png")) == [("a.png", None)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "does not exist"),
        (["notes.txt"], "contains no images"),
        (["a.png", "0/b.png"], "a.png is in none"),
        (["a.png", "train.csv", "test.csv"], "several label files: test.csv, train.csv"),
        (["a.png", "places.csv"], "--data.labels=ignore"),
        (["run.json", "journal/0.jsonl", "images/a.png"], "is a run directory"),
    ],
)
def test_list_source_rejects_invalid_directory(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        list_labels(create_files(tmp_path / "data", *files))


def test_list_source_rejects_unreadable_class_directory(tmp_path, monkeypatch):
    source, scandir = create_files(tmp_path, "0/a.png", "1/a.png"), os.scandir

    def scandir_with_error(path):
        if path == str(tmp_path / "1"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir_with_error)
    with pytest.raises(InputError, match="1 cannot be read .Permission denied"):
        list_labels(source)


def test_list_source_converts_nips17_labels_to_zero_based(shared):
    listing = list_source(str(shared / "nips17"), ClassMap())
    rows = [line.split(",") for line in (shared / "nips17/images.csv").read_text("utf-8").splitlines()[1:]]
    assert [(e.name, e.label + 1, e.target + 1) for e in listing.entries] == [
        (f"{row[0]}.png", int(row[6]), int(row[7])) for row in rows
    ]
    assert all(entry.path.is_file() for entry in listing.entries)


@pytest.mark.parametrize("content", ["", "{}", "[1]", '{"command": "train", "epochs": 3}'])
def test_list_source_keeps_directory_with_foreign_run_json(tmp_path, content):
    source = create_files(tmp_path, "0/a.png", "1/a.png")
    for directory in (tmp_path, tmp_path / "1"):
        (directory / "run.json").write_text(content)
    assert list_labels(source) == [("0/a.png", 0), ("1/a.png", 1)]


def test_is_run_directory_recognizes_released_runs():
    manifests = list((Path(__file__).parents[1] / "released/format1").glob("*/run.json"))
    assert manifests
    assert all(is_run_directory(path.parent) for path in manifests)


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "rows",
    [
        'b.png,1,"5 inch\nc.png,2,x\n',
        'b.png,1,"5 inch\nc.png,2,"7 inch\n',
        'b.png,1,"5 inch\nc.png,2,7"\n',
        'b.png,1,"5 inch\nc.png,2',
        'b.png,1,"5 inch\n' + "c.png,2,x\n" * 20_000,
    ],
    ids=["unclosed", "reopened", "closed later", "short row", "over field limit"],
)
def test_list_source_names_line_of_unmatched_quote(read_rows, rows, delimiter):
    with pytest.raises(InputError, match="line 3: .*quote"):
        read_rows(f"filename,label,comment\na.png,0,\n{rows}".replace(",", delimiter))


@pytest.mark.parametrize("comment", ['5" disk', '"""5 inch"', '"two lines,\nsecond line"', '"a, b, c, d"'])
def test_list_source_accepts_valid_quotes(read_rows, comment):
    text = f'"Title\nfilename,label,target,comment\na.png,12,0,{comment}\nb c.JPG,0,7,"x"'
    assert read_rows(text) == EXPECTED


@pytest.mark.parametrize(
    "names", [["normal", "true"], ["no", "yes"], ["007", "010"], ["7", "007", "7.0"], ["008", "1e3", "null"]]
)
def test_class_map_keeps_names_as_typed_through_yaml(tmp_path, names):
    class_map = ClassMap(names)
    assert class_map.names == names
    assert [class_map.get_index(name) for name in names] == list(range(len(names)))
    write_yaml(tmp_path / "classes.yaml", names)
    nodes = yaml.compose((tmp_path / "classes.yaml").read_text()).value
    assert [node.value for node in nodes] == names
    assert all(node.style == "'" for node in nodes if node.value != "normal")


def test_get_index_matches_stripped_zeros_only_if_unambiguous():
    assert ClassMap(["010", "007"]).get_index("7") == 1
    with pytest.raises(InputError, match="'7' could be the class 07 or 007"):
        ClassMap(["07", "007"]).get_index("7")


@pytest.mark.parametrize("name", [True, None, 1.1])
def test_class_map_rejects_name_that_yaml_converted(name):
    with pytest.raises(InputError, match="in quotes"):
        ClassMap(["normal", name])


def test_get_imagenet_names_matches_timm():
    from timm.data import ImageNetInfo

    assert get_imagenet_names() == [text.split(",")[0] for text in ImageNetInfo().label_descriptions()]
    assert [ClassMap().get_index(name) for name in ImageNetInfo().label_names()] == list(range(1000))


def test_rows_without_header_may_end_with_a_delimiter(read_rows):
    assert read_rows("a.png,12,\n") == read_rows("filename,label\na.png,12\n")


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("delimiter", [" ", "   ", "\t", ",", ", ", ";"])
def test_two_columns_need_no_header_and_may_be_separated_by_spaces(tmp_path, header, delimiter):
    rows = [("filename", "label")] * header + [("a.png", "2"), ('"b c.png"', "0")]
    for name in ("a.png", "b c.png"):
        (tmp_path / name).touch()
    (tmp_path / "val.txt").write_text("".join(f"{delimiter.join(row)}\r\n" for row in rows))
    entries = list_source(str(tmp_path / "val.txt"), ClassMap()).entries
    assert [(entry.name, entry.label) for entry in entries] == [("a.png", 2), ("b c.png", 0)]


@pytest.mark.parametrize("name", ["labels.txt", "val.txt", "metadata.jsonl", "Ground Truth.xlsx", "annotations.json"])
def test_directory_with_unread_label_file_is_rejected_unless_ignored(tmp_path, name):
    (tmp_path / "a.png").touch()
    (tmp_path / name).write_text("cat\ndog\n")
    with pytest.raises(InputError, match=f"{name} seems to hold labels"):
        list_source(str(tmp_path), ClassMap())
    assert len(list_source(str(tmp_path), ClassMap(), labelled=False).entries) == 1
    assert len(list_source(str(tmp_path), ClassMap(["cat", "dog"])).entries) == 1


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_archive_is_rejected_with_advice_that_works(tmp_path, archive_format):
    archive = shutil.make_archive(str(tmp_path / "photos"), archive_format, tiny.write_data(tmp_path / "data", 2))
    with pytest.raises(InputError, match="Extract an archive and pass its directory"):
        list_source(archive, ClassMap())
    shutil.unpack_archive(archive, tmp_path / "extracted")
    assert [entry.label for entry in list_source(str(tmp_path / "extracted"), ClassMap()).entries] == [0, 1]


@pytest.mark.parametrize(
    "text", ['"cat"\n"dog,wild"\n', 'cat,\n"dog,wild",\n', "cat;\ndog,wild;\n", 'cat\n""\ndog,wild']
)
def test_class_list_from_a_spreadsheet_gives_the_names(tmp_path, text):
    (tmp_path / "classes.csv").write_text(text)
    assert ClassMap(tmp_path / "classes.csv").names == ["cat", "dog,wild"]

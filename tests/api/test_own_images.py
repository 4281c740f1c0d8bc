"""Folders, label files and class lists as people have them."""

import csv
import io
import shutil
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from coopkit import DataError
from coopkit.datasets.class_lists import read_class_list
from coopkit.datasets.image_folder import read_images
from coopkit.inputs import class_names
from coopkit.selection import balanced, select
from coopkit.utils import limits


def counts(items):
    return dict(Counter(item.classname for item in items))


def test_a_fifth_of_each_class_is_held_out_wherever_the_folder_is(make_photos, tmp_path):
    root = make_photos({"cat": 16, "dog": 5, "dog/puppies": 5, "owl": 1, ".cache": 1, "__MACOSX/cat": 1})
    images = read_images(root).with_test_set()
    assert (counts(images.train), counts(images.test)) == ({"cat": 13, "dog": 8, "owl": 1}, {"cat": 3, "dog": 2})
    moved = read_images(root.rename(tmp_path / "moved")).with_test_set()
    assert [item.impath.replace("/moved/", "/photos/") for item in moved.test] == [item.impath for item in images.test]


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        ({"Train/cat": 6, "valid/Cat": 1, "TEST/cat": 2}, (6, 1, 2)),
        ({"train/cat": 6, "val/cat": 2}, (6, 0, 2)),
        ({"train/cat": 6, "test": 3}, (5, 0, 1)),
        ({"train/cat": 6, "test/cat": 2, "notes": 1}, (6, 0, 2)),
    ],
)
def test_split_folders(make_photos, folders, sizes):
    images = read_images(make_photos(folders)).with_test_set()
    assert (images.names, (len(images.train), len(images.val), len(images.test))) == (["cat"], sizes)


def test_train_can_be_a_class(make_photos):
    assert read_images(make_photos({"train": 1, "train/@eaDir": 1, "bus": 1})).names == ["bus", "train"]
    with pytest.raises(DataError, match="may be a split"):
        read_images(make_photos({"train/steam": 1}))


def test_nothing_is_left_out_in_silence(make_photos, caplog):
    assert read_images(make_photos({"cat": 1, "dog": 1, "empty": 0, ".": 1})).names == ["cat", "dog"]
    assert "in no class folder" in caplog.text
    assert "empty, which holds no images" in caplog.text


def test_names_that_clip_reads_alike(make_photos):
    apart = unicodedata.normalize("NFD", "café")
    assert read_images(make_photos({f"train/{apart}": 1, "test/café": 1})).names == ["café"]
    with pytest.raises(DataError, match=r"cannot tell the folder names .* apart"):
        read_images(make_photos({"sea_lion": 1, "Sea lion": 1}, "other"))


def test_copies_never_stand_on_both_sides(make_photos):
    root = make_photos({"cat": 15, "dog": 15})
    for file in list(root.glob("cat/*")):
        shutil.copy(file, file.with_name(f"copy of {file.name}"))
    for file in list(root.glob("dog/*"))[:10]:
        shutil.copy(file, root / "cat" / f"mislabelled {file.name}")
    images = read_images(root).with_test_set()
    train, test = ({Path(item.impath).read_bytes() for item in items} for items in (images.train, images.test))
    assert test
    assert not train & test


def test_shots_are_the_only_bound_on_the_training_images(photos):
    assert counts(select(read_images(photos), "photos", shots=2).train) == {"cat": 2, "dog": 2}
    assert counts(select(read_images(photos), "photos").train) == {"cat": 15, "dog": 10}


def test_small_classes_are_repeated(make_photos):
    items = read_images(make_photos({"cat": 9, "dog": 2, "owl": 1})).train
    assert counts(balanced(items)) == {"cat": 9, "dog": 4, "owl": 4}
    assert set(balanced(items)) == set(items)


@pytest.fixture
def table(make_photos):
    root = make_photos({"a": 3})

    def read(text):
        (root / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        images = read_images(root / "labels.csv")
        splits = {"train": images.train, "val": images.val, "test": images.test}
        return sorted((Path(i.impath).name, i.classname, split) for split, items in splits.items() for i in items)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/0.png,cat\na/1.png,sea lion\n",
        "a/0.png,cat\na/1.png,sea lion",
        "\ufeffPATH;Class Name\r\na\\0.png;cat\r\n;\r\n\r\na\\1.png;sea lion\r\n",
        "My pets, 2024\n\nLabel\tsize\tFile\ncat\t1,5\ta/0.png\nsea  lion\t\ta/1.png\n",
        'sep=;\nBild;Tier\n"a/0.png"; cat ;;\na/1.png;"sea lion"\na/1.png;Sea_Lion\n',
        "\ufeffpath,label\na/0.png,cat\n\ufeffpath,label\nA/1.PNG,sea lion\n",
        ",image,label\n0,a/0.png,cat\n,image,label\n1,a/1.png,sea lion\n",
    ],
)
def test_label_files(table, text):
    assert table(text) == [("0.png", "cat", "train"), ("1.png", "sea lion", "train")]


def test_accents_in_paths_may_be_stored_either_way(table):
    Path("photos/a/0.png").rename("photos/é.png")
    assert len(table(unicodedata.normalize("NFD", "é.png,cat\na/1.png,dog"))) == 2


def test_a_split_column_and_mixed_letter_case(table):
    found = table("path,label,split\na/0.png,Cat,Train\na/1.png,cat,validation\na/2.png,cat,test")
    assert found == [("0.png", "cat", "train"), ("1.png", "cat", "val"), ("2.png", "cat", "test")]


@pytest.mark.parametrize("header", ["", "filepaths,labels,data set\n", "Bild,Tier,Teil\n"])
def test_splits_are_kept_under_any_heading(table, header):
    found = table(f"{header}a/0.png,cat,train\na/1.png,cat,test")
    assert found == [("0.png", "cat", "train"), ("1.png", "cat", "test")]


@pytest.mark.parametrize("other", ["cat.", "ｃａｔ", "ca\u200bt"])
def test_a_label_that_was_typed_another_way_is_no_class_of_its_own(table, other):
    assert {name for _, name, _ in table(f"a/0.png,cat\na/1.png,{other}")} == {"cat"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "No row"),
        ("scan,cat\na/0.png,cat", "Line 1 .* not a file"),
        ("path,label\n9.png,cat", "No row"),
        ("a/9.png,cat\na/0.png,cat", "Line 1 .* not a file"),
        ("path,label\nscan,cat\na/0.png,cat", "Line 2 .* not a file"),
        ("path,label\na/0.png,cat\n\na/1.png,", "Line 4 .* no label"),
        ("path,label\na/0.png,cat, tabby", "more cells"),
        ("a/0.png,cat,big", "which column"),
        ("path,label,class\na/0.png,pet,cat", "which column"),
        ("left,right,label\na/0.png,a/1.png,cat", "Several columns"),
        ("a/0.png,cat\na/0.png,dog", "earlier one"),
        ("path,label,split\na/0.png,cat,later", "train, val or test"),
        ('path,label,note\na/0.png,cat,"big\na/1.png,dog,', "quotation marks"),
        ("a/0.png,cat".encode("utf-16"), "UTF-8"),
        (f"a/0.png,{'x' * 256}", "255 characters"),
    ],
)
def test_label_files_that_are_unclear(table, text, message):
    with pytest.raises(DataError, match=message):
        table(text)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("ab,;|'\"=é", min_size=1, max_size=8), st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]))
def test_any_label_survives_a_spreadsheet(table, name, separator, ending):
    text = io.StringIO()
    rows = [("path", "label"), ("a/0.png", name), ("a/1.png", "zebra")]
    csv.writer(text, delimiter=separator, lineterminator=ending).writerows(rows)
    assert table(text.getvalue()) == [("0.png", name, "train"), ("1.png", "zebra", "train")]


def test_limits(table, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CLASSES", 2)
    with pytest.raises(DataError, match="limit is 2"):
        table("a/0.png,x\na/1.png,y\na/2.png,z")
    monkeypatch.setitem(limits.MAX_BYTES, "label file", 5)
    with pytest.raises(DataError, match="larger than"):
        table("a/0.png,x")


def read_list(text):
    Path("classes.txt").write_bytes(text.encode())
    return class_names("classes.txt")


@pytest.mark.parametrize(
    "text",
    [
        "cat\ntench, a fish\n",
        "\ufeff\r\ncat\r\n tench, a fish \r\n\r\nCAT\r\n",
        'cat,"tench, a fish"',
        "# version 2\nMy animals:\ncat\ntench, a fish",
        'My classes\n\nClass,\ncat,\n"tench, a fish",\n,\n',
        "cat\n\ntench, a fish\n\n",
        "- cat\n- tench, a fish",
        "1. cat\n2. tench, a fish",
        '[\n  "cat",\n  "tench, a fish"\n]',
        "['cat', 'tench, a fish']",
        "# v2\nCLASSES: list[str] = [\n    'cat',  # common\n    'tench, a fish',\n]\n",
        "('cat', 'tench, a fish')",
        "'cat',\n'tench, a fish',",
        "{0: 'cat',\n 1: 'tench, a fish'}",
        '{"0": ["n02123045", "cat"], "1": ["n01440764", "tench, a fish"]}',
        '{"cat": 0, "tench, a fish": 1}',
        '{"size": 224, "id2label": {"0": "cat", "1": "tench, a fish"}}',
        '[{"id": 1, "name": "cat"}, {"id": 2, "name": "tench, a fish"}]',
        "path: pets\nnc: 2\nnames: ['cat', 'tench, a fish']",
        "train: images/train\nnames:\n  0: cat  # common\n  1: tench, a fish",
        "classes:\n- cat\n- 'tench, a fish'",
        "---\n- cat\n- 'tench, a fish'",
        "0 cat\n1 tench, a fish",
        "1\tcat\n3\ttench, a fish",
        "0,cat\n1,tench, a fish",
        "cat 0\ntench, a fish 1",
        "n02123045 cat\nn01440764 tench, a fish",
        'label,name\n0,cat\n1,"tench, a fish"',
        "id;name\n0;cat\nid;name\n1;tench, a fish",
        "Animals\nid;NAME\n0;cat\n1;tench, a fish",
    ],
)
def test_class_lists(text):
    assert read_list(text) == ["cat", "tench, a fish"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "empty"),
        ("cat\nCat", "two or more"),
        ("0,cat,small\n1,dog,large", "several columns"),
        ("id,class", "two or more"),
        ("id,class\n0,\n1,", "two or more"),
        ("Classes, 2024\nid,class\n0,cat\n1,dog", "Several cells"),
        ("bottle\nlabel\ncap", "may be a class or a heading"),
        ("My pets\n\ncat\ndog", "Line 1 .* a class or a title"),
        ("My pets,\r\n,\r\ncat,\r\ndog,", "Line 1 .* a class or a title"),
        ("Pets\nMay 2024\n\na\nb\nc\nd\ne", "Line 1 .* a class or a title"),
        ("Pet classes\ncat\ndog", "Line 1 .* a class or a title"),
        ("Pets\n====\ncat\ndog", "Line 2 .* a class or a title"),
        ("Pets\n0 cat\n1 dog", "a title above numbered names"),
        ("cat,small\ndog,large", "several columns"),
        ('{"cat": "small", "dog": "large"}', "has no list"),
        ("['cat', 'dog'", "is not valid"),
    ],
)
def test_class_lists_that_are_unclear(text, message):
    with pytest.raises(DataError, match=message):
        read_list(text)


@given(
    st.lists(st.text("ab1 ,;|'=é-", min_size=1, max_size=6), min_size=2, max_size=6, unique=True),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([[], [("My classes",), ()]]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_any_class_table_survives_a_spreadsheet(tmp_path_factory, words, separator, ending, title, encoding):
    names, file = [f"x{word}x" for word in words], tmp_path_factory.getbasetemp() / "classes.csv"
    with file.open("w", encoding=encoding, newline="") as opened:
        csv.writer(opened, delimiter=separator, lineterminator=ending).writerows(
            [*title, ("id", "Class"), *enumerate(names), ("", "")]
        )
    assert read_class_list(file) == names


@pytest.mark.parametrize("names", [["1 star", "2 stars"], ["grade 0", "grade 1"], ["7 up", "501 jeans"], ["0", "1"]])
def test_numbers_that_belong_to_the_names(names):
    assert read_list("\n".join(names)) == names


def test_yaml_does_not_turn_names_into_values():
    assert read_list("names: [yes, no, 007, null]") == ["yes", "no", "007", "null"]


def test_the_heading_class_settles_what_was_unclear():
    assert read_list("class\nhot dog\n\n1 euro\n2 euro") == ["hot dog", "1 euro", "2 euro"]


def test_one_class_is_not_scored(make_photos, command):
    root = make_photos({"pets": 10})
    status, _, err = command("train", "--trainer", "ZeroshotCLIP", "--dataset", "ImageFolder", "--root", root)
    assert (status, "only one class, 'pets'" in err) == (1, True)


def test_train_and_data_check_read_the_same_folder(photos, command):
    status, out, _ = command("train", "--trainer", "ZeroshotCLIP", "--dataset", "ImageFolder", "--root", photos)
    assert (status, "* total: 25" in out) == (0, True)
    assert (
        command("data", "check", "ImageFolder", "--root", photos)[1] == "ImageFolder: ok, 2 classes, 20 train, 5 test\n"
    )
    assert command("data", "list")[0] == 0
    assert "--root" in command("train", "--trainer", "ZeroshotCLIP", "--dataset", "ImageFolder")[2]

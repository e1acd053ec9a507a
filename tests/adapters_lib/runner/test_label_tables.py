import numpy as np
import pytest
from PIL import Image

import adapters_lib
from adapters_lib.runner import data
from adapters_lib.runner.data.image_index import ImageIndex
from adapters_lib.runner.options import TableOptions

LABELS = {"001": "cat", "002": "cat", "003": "dog, wild", "004": "dog, wild"}


def save_files(root, images, tables):
    random = np.random.default_rng(0)
    for name in images:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(4, 4), dtype=np.uint8)).save(root / name)
    for name, text in tables.items():
        (root / name).write_bytes(text.encode())
    return root


def get_labels(dataset, *splits):
    return {
        split.images.paths[index].stem: dataset.classes[label]
        for split in splits
        for index, label in zip(split.indices, split.labels, strict=True)
    }


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file_name,label\n", 'images/{id}.png,"{label}"\n'),
        ("\ufeffImage;Class\r\n", "{id}.PNG;{label}\r\n"),
        ("sep=;\nMy labels;;\n;;\nid;breed;\n", "{number};{label};\n;;\n"),
        ("", "{id}\t{label}\r"),
        ("id,label\n", '{number}.0,"{label}"\n'),
        (",id,dx\n", '{number},{id},"{label}"\n'),
        ('"path", "age", "label"\n', '"C:\\data\\images\\{id}.png", "7", "{label}"\n'),
        ("class_id,class_name,photo\n", '{is_dog},"{label}",{id}.jpg\n'),
        ('filename,cat,"dog, wild"\n', "{id}.png,{is_cat}.0,{is_dog}.0\n"),
    ],
)
def test_table_variants_give_the_same_labels(tmp_path, header, row):
    rows = (
        row.format(id=id, number=int(id), label=y, is_cat=int(y == "cat"), is_dog=int(y != "cat"))
        for id, y in reversed(LABELS.items())
    )
    save_files(tmp_path, [f"images/{id}.png" for id in LABELS], {"a.csv": header + "".join(rows)})
    for source in (tmp_path, tmp_path / "a.csv"):
        dataset = data.load_dataset(source)
        assert get_labels(dataset, dataset.train, dataset.test) == LABELS


@pytest.mark.parametrize("label", ["NA", "null", "NaN", "#REF!", "#NAME?", "#DIV/0!"])
def test_error_value_is_not_a_class(tmp_path, label):
    save_files(tmp_path, ["1.png", "2.png"], {"a.csv": f"id,label\n1,cat\n2,{label}"})
    with pytest.raises(data.DataError, match="line 3: '2' has no label"):
        data.load_dataset(tmp_path)


def test_table_is_read_as_utf_16_and_refused_in_a_code_page(tmp_path):
    save_files(tmp_path, [f"{index}.png" for index in range(4)], {})
    text = "file\tlabel\r\n0\tthé\r\n1\tthé\r\n2\tcafé\r\n3\tcafé\r\n"
    (path := tmp_path / "labels.txt").write_bytes(text.encode("utf-16"))
    assert data.load_dataset(path).classes == ["café", "thé"]
    path.write_bytes(text.encode("cp1252"))
    with pytest.raises(data.DataError, match=r"line 2: .* CSV UTF-8"):
        data.load_dataset(path)


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": "id,y\n1,a\n2,b", "test.csv": "id,y\n1,b\n2,a"},
        {
            "train/metadata.csv": "file_name,label\n1.png,a\n2.png,b",
            "test/metadata.csv": "file_name,label\n1.png,b\n2.png,a",
        },
        {"all.csv": "file,label\ntrain/1.png,a\ntrain/2.png,b\ntest/1.png,b\ntest/2.png,a"},
        {"all.tsv": "id\tlabel\tSplit\n1\ta\tTrain\n2\tb\tTrain\n1\tb\tTest\n2\ta\tTest"},
    ],
)
def test_tables_define_the_splits(tmp_path, tables):
    images = [f"{split}/{id}.png" for split in ("train", "test") for id in (1, 2)]
    dataset = data.load_dataset(save_files(tmp_path, images, tables))
    assert get_labels(dataset, dataset.train) == {"1": "a", "2": "b"}
    assert get_labels(dataset, dataset.test) == {"1": "b", "2": "a"}
    assert {path.parent.name for path in dataset.test.images.paths} == {"test"}


def test_kaggle_test_images_without_labels_are_unused(tmp_path):
    tables = {
        "trainLabels.csv": "id,label\n1,0\n2,0\n3,1\n4,1",
        "sample_submission.csv": "id,label\n1,0",
        "test.csv": "id\n1",
    }
    save_files(tmp_path, [*(f"train/{id}.png" for id in range(1, 5)), "test/1.png"], tables)
    with pytest.warns(UserWarning, match="1 images have no label"):
        dataset = data.load_dataset(tmp_path)
    assert get_labels(dataset, dataset.train, dataset.test) == dict(
        zip("1234", "0011", strict=True)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "test and train hold images with no labels"),
        ("id,label\nx,a\ny,b", "No column of .*labels.csv names an image"),
        ("id,label\n9,a\n2,b", "line 2: no image under .* is '9'"),
        ("id,label\n1,a\n2,b", "line 2: '1' matches both"),
        ("id,label\n2,a\n3,", "line 3: '3' has no label"),
        ("id,label\n2,a\n2,b", "2.png is 'a' in .*line 2 and 'b' in .*line 3"),
        ("id,label\n2,cat\n3,Cat", "Spell each label one way"),
        ("id,sex,dx\n2,f,a\n3,f,b\n4,m,b", "'sex'.*'dx'.* Pass --label-column"),
        ("id,label,score\n2,,11\n3,,12", "line 2: '2' has no label"),
        ("id,score\n2,0.5\n3,0.5", "has no column of labels"),
        ("id,label,Train/Test\n2,a,te", "'te' in column 3 .* is not train, val or test"),
        ("id,label,split\n2,a,holdout", "'holdout' in column 3 .* is not train, val or test"),
    ],
)
def test_ambiguous_table_names_the_cause(tmp_path, text, message):
    images = [*(f"train/{id}.png" for id in range(1, 5)), "test/1.png"]
    with pytest.raises(data.DataError, match=message):
        data.load_dataset(save_files(tmp_path, images, {"labels.csv": text}))


def test_table_beside_class_directories_must_agree_with_them(tmp_path):
    tables = {"names.csv": "a,ant\nb,bee", "list.csv": "file,label\n1.png,x\n3.png,y"}
    save_files(tmp_path, ["a/1.png", "a/2.png", "b/3.png", "b/4.png"], tables)
    assert data.load_dataset(tmp_path).classes == ["a", "b"]
    (tmp_path / "list.csv").write_text("file,label\n1.png,x\n2.png,y\n3.png,x\n4.png,y")
    with pytest.raises(data.DataError, match=r"directories and .*list\.csv give different classes"):
        data.load_dataset(tmp_path)
    assert data.load_dataset(tmp_path / "list.csv").classes == ["x", "y"]
    assert data.load_dataset(tmp_path, TableOptions(label_column="label")).classes == ["x", "y"]


ORDER = np.random.default_rng(0).permutation(12).tolist()
EXPECTED = {str(index): ["cat", "dog"][index % 2] for index in range(12)}


def format_rows(header, template, indices=ORDER):
    rows = (
        template.format(
            row=row,
            id=index,
            label=EXPECTED[str(index)],
            split="test" if index < 4 else "train",
            is_train=int(index >= 4),
            y=100 + index % 3,
        )
        for row, index in enumerate(indices)
    )
    return "\n".join([header, *rows])


def load_numbered(root, tables, **columns):
    save_files(root, [f"images/{index}.png" for index in range(12)], tables)
    return data.load_dataset(root, TableOptions(**columns))


@pytest.mark.parametrize(
    ("header", "row", "reading"),
    [
        ("id,relative_path,label", "{row},images/{id}.png,{label}", "2 ('relative_path')"),
        ("id,image_id,label", "{row},{id},{label}", "2 ('image_id')"),
        ("Unnamed: 0,id,label", "{row},{id},{label}", "2 ('id')"),
        ("", "{row},{id}.png,{label}", "2,"),
    ],
)
def test_row_numbers_are_not_images(tmp_path, capsys, header, row, reading):
    dataset = load_numbered(tmp_path, {"a.csv": format_rows(header, row)})
    assert get_labels(dataset, dataset.train, dataset.test) == EXPECTED
    assert f"images in column {reading}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "row", "role", "value"),
    [
        ("id,photo_no,label", "{row},{id},{label}", "image", "photo_no"),
        ("", "{row},{id},{label}", "image", 2),
        ("file,diagnosis,x,y", "{id}.png,{label},{row},{y}", "label", "Diagnosis"),
        ("file,label,a,b", "{id}.png,{label},{split},train", "split", "a"),
    ],
)
def test_flag_settles_an_ambiguous_column(tmp_path, header, row, role, value):
    tables = {"a.csv": format_rows(header, row)}
    with pytest.raises(data.DataError, match=f"Pass --{role}-column"):
        load_numbered(tmp_path, tables)
    with pytest.raises(data.DataError, match=f"--{role}-column 'other' must be the heading"):
        load_numbered(tmp_path, tables, **{f"{role}_column": "other"})
    dataset = load_numbered(tmp_path, tables, **{f"{role}_column": value})
    assert get_labels(dataset, dataset.train, dataset.test) == EXPECTED


def format_part(indices):
    return format_rows("file,label", "{id}.png,{label}", indices)


@pytest.mark.parametrize(
    "tables",
    [
        {"a.csv": format_rows("file,label,Train/Test", "{id}.png,{label},{split}")},
        {"a.csv": format_rows("", "{split},{id}.png,{label}")},
        {"a.csv": format_rows("file,dx,is_training_image", "{id}.png,{label},{is_train}")},
        {"train.csv": format_part(range(4, 12)), "testset.csv": format_part(range(4))},
        {"labels.csv": format_part(ORDER), "test.csv": format_rows("file", "{id}.png", range(4))},
        {"labels.csv": format_part(ORDER), "b.csv": format_rows("file,phase", "{id}.png,{split}")},
    ],
)
def test_test_images_stay_out_of_training(tmp_path, tables):
    dataset = load_numbered(tmp_path, tables)
    assert get_labels(dataset, dataset.train) == dict([*EXPECTED.items()][4:])
    assert get_labels(dataset, dataset.test) == dict([*EXPECTED.items()][:4])


@pytest.mark.parametrize("names", [("train.csv", "final.csv"), ("labels.csv", "holdout.csv")])
def test_table_of_an_unknown_split_is_refused(tmp_path, names):
    tables = dict(zip(names, map(format_part, (range(4, 12), range(4))), strict=True))
    with pytest.raises(data.DataError, match="--split-column"):
        load_numbered(tmp_path, tables)


@pytest.mark.parametrize(
    "row", ["v{index},{label}", "v{index},{label} 1 2 3 4 {label} 5 6 7 {index} "]
)
def test_imagenet_layout_takes_validation_labels_from_a_table(tmp_path, row):
    labels = ["n01440764", "n01443537"] * 2
    images = [*(f"train/{y}/{i}.JPEG" for i, y in enumerate(labels)), "test/t0.JPEG"]
    images += [f"val/v{index}.JPEG" for index in range(4)]
    rows = [row.format(index=index, label=label) for index, label in enumerate(labels)]
    tables = {"LOC_val_solution.csv": "\n".join(["ImageId,PredictionString", *rows])}
    with pytest.warns(UserWarning, match="1 images have no label"):
        dataset = data.load_dataset(save_files(tmp_path, images, tables))
    assert [*get_labels(dataset, dataset.train).values()] == sorted(labels)
    assert get_labels(dataset, dataset.test) == {f"v{i}": y for i, y in enumerate(labels)}


def test_columns_of_an_unlabelled_test_table_are_not_labels(tmp_path):
    tables = {
        "train.csv": format_rows("file,site,target", "{id}.png,cat,{label}", range(4, 12)),
        "test.csv": format_rows("file,site", "{id}.png,cat", range(4)),
    }
    with pytest.warns(UserWarning, match="4 images have no label"):
        dataset = load_numbered(tmp_path, tables)
    assert get_labels(dataset, dataset.train, dataset.test) == dict([*EXPECTED.items()][4:])


def test_class_directory_is_not_a_split(tmp_path):
    images = [f"{name}/{name}{n}.png" for name in ("test_tube", "train", "zoo") for n in (1, 2)]
    dataset = data.load_dataset(save_files(tmp_path, images, {"a.csv": "\n".join(images)}))
    assert (len(dataset.train), len(dataset.test)) == (3, 3)


def test_repeated_file_names_are_found_directly(tmp_path):
    index = ImageIndex(save_files(tmp_path, [f"c{n}/images/0.png" for n in range(3)], {}))
    expected = [tmp_path / "c1/images/0.png"]
    assert index.find("c1/images/0.png") == index.find("0", scope="c1") == expected


def test_run_remembers_its_columns(tmp_path, classifier_options):
    table = format_rows("file,diagnosis,y", "{id}.png,{label},{y}")
    root = save_files(tmp_path / "data", [f"{n}.png" for n in range(12)], {"a.csv": table})
    options = classifier_options | {"steps": 1, "method": "clean", "label_column": "diagnosis"}
    with pytest.raises(data.DataError, match="no label table"):
        adapters_lib.train_classifier(**options, out=tmp_path / "run")
    run = adapters_lib.train_classifier(**options | {"data": root}, out=tmp_path / "run")
    assert run.manifest.classes == ["cat", "dog"]
    assert adapters_lib.evaluate(run, model=options["model"], suite="pgd20")["samples"] == 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ant\nbee\ncow", ["bee", "ant", "cow"]),
        ('red ants\n"bee, honey"\ncattle', ["bee, honey", "red ants", "cattle"]),
        (
            '\ufeffdirectory,name\r\ncow,Kuh\r\nant,Ameise\r\nbee,"A, B"\r\n',
            ["A, B", "Ameise", "Kuh"],
        ),
        ("cow;Kuh;\nant;Ameise;\nBee;A, B;\nfox;Fuchs;", ["A, B", "Ameise", "Kuh"]),
        ("id,name,note\ncow,Kuh,x\nant,Ameise,\nBee,Biene,y", ["Biene", "Ameise", "Kuh"]),
        ("Kuh\tcow\nAmeise\tant\nBiene\tBee", ["Biene", "Ameise", "Kuh"]),
    ],
)
def test_class_names_are_matched_by_name(tmp_path, text, expected):
    (tmp_path / "names").write_bytes(text.encode())
    assert data.read_class_names(tmp_path / "names", ["Bee", "ant", "cow"]) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Ameise\nBiene\nKuh", "which names belong to Bee, ant, cow"),
        ("cow\nAmeise\nBiene", "which names belong to Bee, ant"),
        ("ant,Ameise\ncow,Kuh", "no row for Bee"),
        ("ant,a\ncow,b\nBee,c,d", "line 3: Bee has more than one name"),
    ],
)
def test_ambiguous_class_names_are_refused(tmp_path, text, message):
    (tmp_path / "names").write_text(text)
    with pytest.raises(ValueError, match=message):
        data.read_class_names(tmp_path / "names", ["Bee", "ant", "cow"])

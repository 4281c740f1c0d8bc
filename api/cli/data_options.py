"""Options for reading a table of labels, shared by the commands that take labelled images."""

import argparse
from typing import Any

DATA_HELP = "a folder of class folders, a folder of train/val/test splits, or a table of labels or its folder"


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("label tables", "Needed only if a table is ambiguous.").add_argument
    add("--images", dest="image_dir", metavar="DIR", help="the folder of the images (default: the table's folder)")
    add("--path-column", metavar="C", help="the column of the images' paths, file names or ids")
    add("--label-column", metavar="C", help="the column of the labels; `none` uses the subfolders as the classes")
    add("--split-column", metavar="C", help="a column of train/val/test, or with True for held-out images; or `none`")
    add("--group-column", metavar="C", help="images with the same value, such as a patient, are held out together")
    add("--skip-unlabelled", action="store_true", help="skip rows without a label instead of stopping")


def data_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that were given as keyword arguments for the API. They are the fields of DataOptions."""
    names = ("image_dir", "path_column", "label_column", "split_column", "group_column", "skip_unlabelled")
    return {name: value for name in names if (value := getattr(args, name))}

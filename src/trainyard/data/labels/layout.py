"""Infer from a directory tree which directories are classes, which are splits, and which are only wrappers.

A wrapper is a directory whose only child has subdirectories, such as `pets` in `pets/v2/train/cat`.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from trainyard.data.file_tree import normalize_unicode
from trainyard.errors import InputError
from trainyard.schemas.settings.prepare import PrepareSettings

#: The components of a directory's path, relative to the source.
DirectoryPath = tuple[str, ...]

_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training", "trainval", "trn", "learn", "learning"], "train"),
    **dict.fromkeys(
        ["val", "valid", "validate", "validation", "validating", "dev", "eval", "evaluation"], "validation"
    ),
    **dict.fromkeys(["test", "testing", "tests", "tst", "holdout", "heldout"], "test"),
}
#: Generic words, which identify neither a class nor a split.
_STOP_WORDS = "dataset|data|sets?|splits?|images?|imgs?|pictures?|pics|photos?|files|folder|jpe?g|png|raw|all|final"
#: Matches a split word that is directly followed by a stop word, such as `trainset`.
_COMPOUND_SPLIT_PATTERN = re.compile(rf"({'|'.join(_SPLIT_BY_WORD)})({_STOP_WORDS})")
#: Matches directories of images that accompany a dataset without belonging to it.
_AUXILIARY_PATTERN = re.compile(
    r"docs?|assets|figures?|examples?|samples?|previews?|masks|demo|unlabell?ed|pred(ict(ions?)?)?|inference"
)
#: Matches directories that group the images of one class by date or batch, such as `2019` and `batch 2`.
_SUBGROUP_PATTERN = re.compile(
    r"(19|20)\d\d([\W_]?\d\d){0,2}|(batch|part|session|day|cam|camera|run)[\W_]*\d+", re.IGNORECASE
)


class AmbiguousLayoutError(InputError):
    """The directory tree has more than one plausible interpretation."""


class DirectoryLabel(NamedTuple):
    """The split and class that the layout implies for the images in one directory."""

    split: str = "train"
    class_directory: DirectoryPath = ()  # empty if no single directory represents the class
    label: str = ""  # empty if the layout implies no class


@dataclass(frozen=True)
class SplitMatcher:
    """Maps directory names, file names and table cells to `train`, `validation`, `test` or `none`."""

    custom_names: dict[str, str]  # the split of each case-folded name in the `split_names` setting

    @classmethod
    def from_settings(cls, settings: PrepareSettings) -> Self:
        entries = (entry.rpartition(":") for entry in settings.split_names)
        return cls({name.strip().casefold(): split for name, _, split in entries})

    def match_name(self, name: str) -> str | None:
        """Return the split of the last split word in `name`: `validation` for `flowers_validation_1.tfrecord`.

        Custom names take precedence. For a name that could also be a class, use `match_siblings`.
        """
        for part in [name, *reversed(re.split(r"[\W_]+", name))]:
            if part.casefold() in self.custom_names:
                return self.custom_names[part.casefold()]
        return next((_SPLIT_BY_WORD[word] for word in reversed(_tokenize_name(name)) if word in _SPLIT_BY_WORD), None)

    def match_siblings(self, siblings: Iterable[str]) -> dict[str, str]:
        """Return the split of each name in `siblings` that denotes a split.

        A name with additional words matches only if a sibling has the same words and a different split. So
        `seg_train` matches next to `seg_test`, but `bullet_train` does not.
        """
        candidates = {name: split for name in siblings if (split := self.match_name(name))}
        stems = {name: "" if name.casefold() in self.custom_names else strip_split_words(name) for name in candidates}
        splits_by_stem: dict[str, set[str]] = {}
        for name, stem in stems.items():
            splits_by_stem.setdefault(stem, set()).add(candidates[name])
        return {name: candidates[name] for name, stem in stems.items() if not stem or len(splits_by_stem[stem]) > 1}


class _DirectoryNode:
    def __init__(self, path: DirectoryPath) -> None:
        self.path = path
        self.has_images = False  # counts only images directly in this directory
        self.children: dict[str, _DirectoryNode] = {}

    def __str__(self) -> str:
        return "/".join(self.path)

    @property
    def name(self) -> str:
        return self.path[-1]

    def list_subtree(self) -> list["_DirectoryNode"]:
        """Return this node and all its descendants, in breadth-first order."""
        nodes = [self]
        for node in nodes:
            nodes.extend(node.children.values())
        return nodes

    def skip_wrappers(self) -> "_DirectoryNode":
        """Return the first node that is not a wrapper. Images directly in a wrapper are assumed to be illustrations."""
        node = self
        while len(node.children) == 1 and (child := next(iter(node.children.values()))).children:
            node = child
        return node


def strip_split_words(name: str) -> str:
    """Return the words of `name` without split words, stop words and digits: `cats` for `train_cats`."""
    return " ".join(word for word in _tokenize_name(name) if word not in _SPLIT_BY_WORD)


def label_directories(
    directories: Iterable[DirectoryPath], layout: str | None, matcher: SplitMatcher
) -> dict[DirectoryPath, DirectoryLabel]:
    """Return the split and class of each of `directories`, which are the directories that contain images.

    `layout` is a pattern such as `split/class`, or `None` to infer the layout.

    Raises:
        AmbiguousLayoutError: `layout` is `None`, and the tree has more than one plausible interpretation.
        InputError: A directory at the `split` level of `layout` matches no split.
    """
    root = _DirectoryNode(())
    for directory in directories:
        node = root
        for name in directory:
            node = node.children.get(name) or node.children.setdefault(name, _DirectoryNode((*node.path, name)))
        node.has_images = True
    labels = _apply_layout(root, layout.split("/"), matcher) if layout else _infer_layout(root.skip_wrappers(), matcher)
    labels = _match_training_spelling(labels)
    return {node.path: labels.get(node.path, DirectoryLabel()) for node in root.list_subtree() if node.has_images}


def _apply_layout(
    root: _DirectoryNode, levels: list[str], matcher: SplitMatcher
) -> dict[DirectoryPath, DirectoryLabel]:
    """Label the tree according to the `levels` of the `layout` setting."""
    # The first level is below the wrappers, unless the tree is then too shallow for all levels.
    nodes = root.list_subtree()
    base_depth = max(0, min(len(root.skip_wrappers().path), len(nodes[-1].path) - len(levels)))
    depth_by_level = {level: base_depth + depth for depth, level in enumerate(levels, 1)}
    labels = {}
    for node in nodes:
        ancestors = {level: node.path[:depth] for level, depth in depth_by_level.items() if depth <= len(node.path)}
        split = matcher.match_name(ancestors["split"][-1]) if "split" in ancestors else "train"
        if split is None:
            raise InputError(
                f"the directory {'/'.join(ancestors['split'])} does not match a known split; "
                f"map its name to a split, for example with split_names={ancestors['split'][-1]}:test"
            )
        class_directory = ancestors.get("class", ())
        label = normalize_unicode(class_directory[-1]) if class_directory else ""
        labels[node.path] = DirectoryLabel(split, class_directory, label)
    return labels


def _infer_layout(root: _DirectoryNode, matcher: SplitMatcher) -> dict[DirectoryPath, DirectoryLabel]:
    """Label the tree under `root`, whose children are splits, classes, or one dataset plus auxiliary directories."""
    splits = matcher.match_siblings(root.children)
    if _has_train_and_other_split(splits):
        return _label_split_first_layout(root, splits, matcher)

    # A deeper directory that contains splits is either a class or the root of a dataset.
    split_parents = [
        node for node in root.list_subtree()[1:] if _has_train_and_other_split(matcher.match_siblings(node.children))
    ]
    dataset_roots = [node for node in split_parents if _has_classes_within_splits(node, matcher)]
    if len(dataset_roots) == 1:
        return _infer_layout(dataset_roots[0], matcher)
    if dataset_roots:
        raise _build_ambiguity_error(
            f"{dataset_roots[0]} and {dataset_roots[1]} both contain splits with subdirectories", "*/split/class"
        )

    data_nodes = [child for name, child in root.children.items() if not _is_auxiliary_name(name)]
    has_splits_per_class = len(split_parents) > 1 and not any(map(_is_generic_name, root.children))
    if len(data_nodes) == 1 < len(root.children) and not has_splits_per_class:
        data_root = data_nodes[0].skip_wrappers()
        if len(data_root.children) > 1:
            return _infer_layout(data_root, matcher)
    if not split_parents:
        _validate_children_are_classes(root, splits, matcher)
    if all(map(_is_generic_name, root.children)):
        return {}
    return {
        path: label
        for child in root.children.values()
        for path, label in _label_class_directory(child, matcher).items()
    }


def _has_train_and_other_split(splits: dict[str, str]) -> bool:
    return "train" in splits.values() and len(set(splits.values())) > 1


def _has_classes_within_splits(node: _DirectoryNode, matcher: SplitMatcher) -> bool:
    """Return whether at least two subdirectory names, other than subgroups, recur across the splits of `node`."""
    name_counts = Counter(
        name for split in matcher.match_siblings(node.children) for name in node.children[split].children
    )
    return sum(count > 1 and not _SUBGROUP_PATTERN.fullmatch(name) for name, count in name_counts.items()) > 1


def _label_split_first_layout(
    root: _DirectoryNode, splits: dict[str, str], matcher: SplitMatcher
) -> dict[DirectoryPath, DirectoryLabel]:
    """Label a tree in which the children of `root` named in `splits` are split directories."""
    training_nodes = [root.children[name].skip_wrappers() for name, split in splits.items() if split == "train"]
    class_names = {name for node in training_nodes for name in node.children}
    non_split_nodes = [child for name, child in root.children.items() if name not in splits]
    if len(class_names) < 2 or all(map(_is_generic_name, class_names)):
        if unexpected_nodes := [node for node in non_split_nodes if not _is_auxiliary_name(node.name)]:
            raise _build_ambiguity_error(
                f"the directories {', '.join(splits)} appear to be splits, but {unexpected_nodes[0]} appears to be "
                "a class",
                "class",
            )
        # Names such as `train_cats` and `test_dogs` encode both the split and the class.
        stems = {name: strip_split_words(name) for name in splits}
        return {
            node.path: DirectoryLabel(split, label=stems[name] if len(set(stems.values())) > 1 else "")
            for name, split in splits.items()
            for node in root.children[name].list_subtree()
        }

    training_classes = set(map(_normalize_spelling, class_names))
    for node in non_split_nodes:
        if training_classes & set(map(_normalize_spelling, node.skip_wrappers().children)):
            raise AmbiguousLayoutError(
                f"the directory {node} contains the same classes as its sibling splits, but does not match a known "
                f"split; set split_names={node.name}:train, or :validation, :test or :none"
            )
    return {
        path: label
        for name, split in splits.items()
        for path, label in _label_split_directory(root.children[name], split, training_classes, matcher).items()
    }


def _label_split_directory(
    split_node: _DirectoryNode, split: str, training_classes: set[str], matcher: SplitMatcher
) -> dict[DirectoryPath, DirectoryLabel]:
    """Label the subtree of one split. A generic directory such as `test/images` gets no class.

    `training_classes` contains the class names of the training split, after `_normalize_spelling`.
    """
    labels = {node.path: DirectoryLabel(split) for node in split_node.list_subtree()}
    class_parent = split_node.skip_wrappers()
    class_nodes = list(class_parent.children.values())
    # If a split has only one class, and that class has subdirectories, `skip_wrappers` descends into the class.
    if class_parent is not split_node and not training_classes & set(map(_normalize_spelling, class_parent.children)):
        matches = [node for node in split_node.list_subtree()[1:] if _normalize_spelling(node.name) in training_classes]
        class_nodes = matches[:1] or class_nodes
    for class_node in class_nodes:
        name = class_node.name
        is_non_class_name = (
            _is_generic_name(name)
            or matcher.match_siblings([name])
            or name.casefold() == "unknown"
            or _is_auxiliary_name(name)
        )
        if _normalize_spelling(name) in training_classes or not is_non_class_name:
            label = DirectoryLabel(split, class_node.path, normalize_unicode(name))
            labels |= {node.path: label for node in class_node.list_subtree()}
    return labels


def _label_class_directory(class_node: _DirectoryNode, matcher: SplitMatcher) -> dict[DirectoryPath, DirectoryLabel]:
    """Label the subtree of one class. The outermost split directory on each path determines the split.

    `cat/cat_test` is a split directory, but `test_tube/test_tube` is not.
    """
    class_name = class_node.name
    split_by_path: dict[DirectoryPath, str | None] = {class_node.path: None}
    for node in class_node.list_subtree():
        child_splits = matcher.match_siblings(node.children)
        for name, child in node.children.items():
            if name == class_name and len(child_splits) < 2:
                child_splits.pop(name, None)
            elif strip_split_words(name) == strip_split_words(class_name) and (split := matcher.match_name(name)):
                child_splits[name] = split
            split_by_path[child.path] = split_by_path[node.path] or child_splits.get(name)
    return {
        path: DirectoryLabel(split or "train", class_node.path, normalize_unicode(class_name))
        for path, split in split_by_path.items()
    }


def _validate_children_are_classes(root: _DirectoryNode, splits: dict[str, str], matcher: SplitMatcher) -> None:
    """Raise `AmbiguousLayoutError` if the children of `root` could be splits, or could contain the classes."""
    nested_names = {
        name: {
            nested_name
            for nested_name in child.skip_wrappers().children
            if not _SUBGROUP_PATTERN.fullmatch(nested_name) and not matcher.match_siblings([nested_name])
        }
        for name, child in root.children.items()
    }
    name_counts = Counter(name for names in nested_names.values() for name in names)
    common_names = sorted(name for name, count in name_counts.items() if 2 * count > len(nested_names) > 1)
    if len(common_names) > 1:
        raise AmbiguousLayoutError(
            f"the directories {_format_names(root.children)} all contain the directories "
            f"{_format_names(common_names)}, so either level could be the classes. Set layout=class for the outer "
            "level, or layout=*/class for the inner level; if the outer directories are splits, map them, for "
            f"example with split_names={min(nested_names)}:train,{max(nested_names)}:test"
        )
    nested_child_count = sum(map(bool, nested_names.values()))
    for name, child in root.children.items():
        has_only_subdirectories = len(nested_names[name]) > 1 and not child.has_images
        if has_only_subdirectories and nested_child_count == 1 and (name in splits or _is_generic_name(name)):
            raise _build_ambiguity_error(
                f"{child} could be a class, or could contain the classes {_format_names(nested_names[name])}", "class"
            )
    if len(splits) == len(root.children) > 1:
        raise _build_ambiguity_error(
            f"the directories {_format_names(splits)} appear to be splits, not classes", "class"
        )


def _match_training_spelling(labels: dict[DirectoryPath, DirectoryLabel]) -> dict[DirectoryPath, DirectoryLabel]:
    """Respell held-out labels, so that `test/Cat` and `test/01` get the classes of `train/cat` and `train/1`."""
    training_labels = {entry.label for entry in labels.values() if entry.split == "train"}
    training_spellings = {_normalize_spelling(label): label for label in training_labels}
    return labels | {
        path: entry._replace(label=training_spellings.get(_normalize_spelling(entry.label), entry.label))
        for path, entry in labels.items()
        if entry.label not in training_labels
    }


def _normalize_spelling(label: str) -> str:
    """Remove differences in case, separators and leading zeros."""
    normalized = re.sub(r"[\s_-]+", " ", normalize_unicode(label)).strip().casefold()
    return (normalized.lstrip("0") or normalized[:1]) if normalized.isdecimal() else normalized


def _tokenize_name(name: str) -> list[str]:
    """Return the lowercase words of `name` without digits and stop words: `seg` and `train` for `seg_TrainSet2017`."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    text = re.sub(r"(hold|held)[\W_]out", r"\1out", text)
    words = [
        match[1] if (match := _COMPOUND_SPLIT_PATTERN.fullmatch(word)) else word
        for word in re.findall(r"[^\W\d_]+", text)
    ]
    return [word for word in words if not re.fullmatch(_STOP_WORDS, word)]


def _is_generic_name(name: str) -> bool:
    """Return whether all words of `name` are stop words, as in `images` or `data_01`. A bare number is not generic."""
    return not _tokenize_name(name) and any(map(str.isalpha, name))


def _is_auxiliary_name(name: str) -> bool:
    return any(map(_AUXILIARY_PATTERN.fullmatch, _tokenize_name(name)))


def _format_names(names: Iterable[str]) -> str:
    sorted_names = sorted(names)
    return ", ".join(sorted_names if len(sorted_names) <= 4 else [*sorted_names[:3], "..."])


def _build_ambiguity_error(reason: str, example_layout: str) -> AmbiguousLayoutError:
    return AmbiguousLayoutError(
        f"{reason}. Set source to the dataset's root directory, or specify each level, for example with "
        f"layout={example_layout}"
    )

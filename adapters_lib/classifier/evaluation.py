"""`dac evaluate --model`: preparing a model that dac did not train."""

from typing import Any

lazy from timm.data import ImageNetInfo

from adapters_lib import models
from adapters_lib.classifier.model import ImageClassifier
from adapters_lib.models import wrapping
from adapters_lib.models.checkpoints import Checkpoint
from adapters_lib.runner import data, hardware, training
from adapters_lib.runner.options import EvaluateOptions

_IMAGENET_CLASS_COUNT = 1000


def prepare_model(
    options: EvaluateOptions, passed_model: Any, context: hardware.ExecutionContext
) -> tuple[ImageClassifier, data.Split, dict[str, Any]]:
    """Return the model, its test images, and the entries that name both in the result."""
    if passed_model is None or (data_source := options.data) is None:
        raise ValueError("Pass a run directory, or --model and --data.")
    if options.save or options.prompt:
        raise ValueError("--save and --prompt require a run directory.")
    source, content = models.find_source(passed_model), data.read_source(data_source, options)
    classes = content.classes
    checkpoint = Checkpoint(options.weights) if options.weights else None
    options, notes = (
        wrapping.apply_notes(options, checkpoint),
        checkpoint.notes if checkpoint else {},
    )
    given_names = options.class_names
    names = data.read_given_names(given_names) if given_names else notes.get("class_names")
    with context.fork_rng(options.seed):
        keeps_head = source.library != "function" and not checkpoint
        class_count = None if keeps_head else len(names or classes)
        network = source.create_network(class_count, options.image_size, pretrained=not checkpoint)
    if keeps_head:
        names = names or source.read_class_names(network)
    if not names and not content.has_class_order and data.depends_on_sorting(classes):
        raise ValueError(
            f"{source.name} does not name its outputs, and the order of the classes "
            f"{data.format_names(classes)} is ambiguous: libraries sort digits and capitals "
            "differently. Pass the name of each output, in order, as --class-names."
        )
    names = names or classes
    split = data.load_with_classes(data_source, _list_aliases(names), options)
    model_input = wrapping.resolve_input(source, network, options, split)
    remedy = "Pass the name of each output, in order, as --class-names"
    model = ImageClassifier.from_source(source, network, model_input, names, remedy)
    if checkpoint:
        training.print_status(wrapping.load_checkpoint(source, model, checkpoint, options), context)
    training.print_status(f"Evaluating {source.name} on {model.describe_preprocessing()}.", context)
    return model, split, {"data": data.resolve_source(data_source), "model": source.name}


def _list_aliases(names: list[str]) -> list[list[str]]:
    """Return `names`, and other spellings that a dataset may use for the same outputs."""
    first_synonyms = [name.partition(",")[0] for name in names]
    is_imagenet = len(names) == _IMAGENET_CLASS_COUNT and first_synonyms[0] == "tench"
    wordnet_ids = ImageNetInfo().label_names() if is_imagenet else []  # such as n01440764
    return [names, first_synonyms, wordnet_ids]

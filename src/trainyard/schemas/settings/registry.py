"""Maps the names that settings accept to import paths, so that an implementation is imported only when used."""

#: Each value names a reader function, which takes `PrepareSettings` and returns the source dataset.
DATASETS = {
    "cifar10": "trainyard.data.readers.cifar:read_cifar10",
    "cifar100": "trainyard.data.readers.cifar:read_cifar100",
    "smallnorb": "trainyard.data.readers.smallnorb:read_smallnorb",
    "folder": "trainyard.data.readers.image_folder:read_image_folder",
    "tfrecord": "trainyard.data.readers.tfrecord:read_tfrecord",
    "parquet": "trainyard.data.readers.parquet:read_parquet",
    "sample": "trainyard.data.readers.synthetic:generate_sample_dataset",
}

#: Each value names a module class that takes an instance of its `config_class`, the image shape and the class count.
NETWORKS = {
    "resnet": "trainyard.models.architectures.resnet:ResNet",
    "speednet": "trainyard.models.architectures.speednet:SpeedNet",
    "mlp": "trainyard.models.architectures.mlp:Mlp",
    "cnn": "trainyard.models.architectures.cnn:Cnn",
    "capsules": "trainyard.models.architectures.capsules:CapsuleNetwork",
}
#: The name of any other network starts with one of these prefixes, or is `package.module:function`.
MODEL_ZOO_PREFIXES = ("timm/", "torchvision/")

#: Each value names a context manager with the interface that `trainyard.training.strategies` documents.
STRATEGIES = {
    "all-reduce": "trainyard.training.strategies.synchronous:open_all_reduce_strategy",
    "local-sgd": "trainyard.training.strategies.synchronous:open_local_sgd_strategy",
    "sync-servers": "trainyard.training.strategies.parameter_server:open_parameter_server_strategy",
    "async-servers": "trainyard.training.strategies.parameter_server:open_parameter_server_strategy",
}

#: Each value names an `IterativeAttack` subclass, or a function that takes the attack runner and optionally `steps`.
ATTACKS = {
    "auto": "trainyard.evaluation.attacks.auto:run_auto_attack",
    "fgsm": "trainyard.evaluation.attacks.pgd:Fgsm",
    "pgd": "trainyard.evaluation.attacks.pgd:Pgd",
    "apgd": "trainyard.evaluation.attacks.pgd:Apgd",
    "apgd-targeted": "trainyard.evaluation.attacks.pgd:run_targeted_apgd",
    "square": "trainyard.evaluation.attacks.square:run_square_attack",
}


def is_custom_reference(reference: str) -> bool:
    """Return whether `reference` has the form `package.module:function`."""
    module, _, function = reference.partition(":")
    return all(name.isidentifier() for name in [*module.split("."), function])

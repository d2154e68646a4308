"""Where each library's `from_pretrained` first looks into a folder, to find its config."""

from paraminit._compat.targets import Target

# The first parameter of each is the folder.
TRANSFORMERS = Target("transformers.utils.hub", "cached_files", ("path_or_repo_id",))
CONFIG_READERS = (
    TRANSFORMERS,
    Target(
        "diffusers.configuration_utils",
        "ConfigMixin.load_config",
        ("pretrained_model_name_or_path",),
    ),
    Target("peft.config", "PeftConfigMixin.from_pretrained", ("pretrained_model_name_or_path",)),
    Target("peft.config", "PeftConfigMixin._get_peft_type", ("model_id",)),
)

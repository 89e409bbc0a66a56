"""Renames attributes that we rely on throughout a copy of vLLM, and counts those drift reports.

A name counts only if a break is reported for it in the folder that it is listed under. On an
untested vLLM, start-up runs the same check and stops at any break. The list is not limited to what
drift can see: it has names that are read with a default, or from a model of any class.
"""

import re

import pytest

from backend_plugin.compat.drift import find_drift
from backend_plugin.compat.drift.sources import plugin_sources

RENAMES = {
    "host/layers": [
        "swiglu_limit",
        "e_score_correction_bias",
        "has_hash_routing",
        "variance_size_override",
        "is_neox_style",
        "kv_a_proj_with_mqa",
        "gqa_interleaved_layout",
        "tped_conv_size",
        "conv1d",
    ],
    "host/cache": ["kv_sharing_target_layer_name", "mamba_type", "page_size_padded"],
    "host/model": [
        "has_own_embed_tokens",
        "num_mtp_layers",
        "packed_modules_mapping",
        "head_size_v",
        "draft_model_config",
        "model_loader_extra_config",
    ],
    "host/connector": [
        "draft_tensor_parallel_size",
        "total_num_kv_heads",
        "kv_connector_extra_config",
    ],
    "devices": [
        "assigned_physical_gpu_ids",
        "user_specified_block_size",
        "is_block_outermost",
        "enforce_eager",
    ],
}
PAIRS = [(folder, name) for folder, names in RENAMES.items() for name in names]
NAMES = re.compile(rf"\b(?:{'|'.join(name for _, name in PAIRS)})\b")


def write_renamed_copy(original, copy):
    """Returns the names that were found. A file without any becomes a link."""
    found = set()
    for source in original.rglob("*.py"):
        target, text = copy / source.relative_to(original), source.read_text()
        target.parent.mkdir(parents=True, exist_ok=True)
        if any(name in text for _, name in PAIRS):
            found.update(NAMES.findall(text))
            target.write_text(NAMES.sub(r"\g<0>_renamed", text))
        else:
            target.symlink_to(source)
    return found


def test_the_plugin_uses_each_name_in_its_folder():
    used = {
        (folder, name)
        for file in plugin_sources().files.values()
        for folder in RENAMES
        if file.path.startswith(f"backend_plugin/{folder}/")
        for name in NAMES.findall(file.content().decode())
    }
    assert set(PAIRS) - used == set()


@pytest.mark.slow
def test_at_least_20_of_25_renamed_attributes_are_reported(installed_vllm, tmp_path):
    renamed = write_renamed_copy(installed_vllm, tmp_path / "vllm")
    assert renamed == {name for _, name in PAIRS}
    assert len(renamed) == 25
    breaks = [finding for finding in find_drift(tmp_path).findings if finding.breaks]
    missed = [
        name
        for folder, name in PAIRS
        if not any(
            finding.file.startswith(f"backend_plugin/{folder}/")
            and finding.symbol.endswith(f".{name}")
            for finding in breaks
        )
    ]
    print("Not reported:", missed)
    assert "swiglu_limit" not in missed  # which would give wrong numbers without any error
    assert len(renamed) - len(missed) >= 20, f"drift missed {missed}"

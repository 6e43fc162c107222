import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.analysis.costs import count_parameters
from support import assert_close


def patch(**options):
    return plugformer.component("embedding", "patch", dim=5, **options)


def test_patches_are_a_strided_convolution():
    embedding, pixels = patch(image_size=[4, 6], patch_size=[2, 3]), torch.randn(2, 3, 4, 6)
    kernels = embedding.projection.weight.view(5, 3, 2, 3)
    expected = F.conv2d(pixels, kernels, embedding.projection.bias, stride=(2, 3)).flatten(2).mT
    assert_close(embedding(pixels)[:, 1:], expected)
    assert torch.equal(embedding(pixels)[1, 0], embedding.class_token.weight[0])


def test_the_vit_preset_is_vit_base():
    from plugformer.blueprint import plan_model
    from plugformer.composition.config import configure

    config = configure(["model=vit", f"head.labels={list(range(1000))}"])
    assert count_parameters(plan_model(config, None).outline()) == 86_567_656


def test_misfits_are_refused():
    with pytest.raises(plugformer.ConfigError, match="patch_size=3 does not divide"):
        patch(image_size=8, patch_size=3)
    with pytest.raises(plugformer.ConfigError, match="one per channel"):
        patch(mean=[0.1, 0.2])
    with pytest.raises(plugformer.InputError, match=r"\[batch, 3, 8, 8\]"):
        patch(image_size=8, patch_size=4)(torch.randn(1, 8, 8, 3))

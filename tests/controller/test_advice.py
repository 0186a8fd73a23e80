"""The warnings about model servers, for command lines as people write them."""

import re

import pytest

from controller.advice.findings import advice_for
from controller.advice.servers import MENTION

VLLM, TGI = "vllm/vllm-openai:v0.11.0", "ghcr.io/huggingface/text-generation-inference:3.3"
FLAG = "--gpu-memory-utilization"
SMALL, ABOVE = "not to the whole GPU", "above its guaranteed"


@pytest.mark.parametrize(
    ("image", "args", "env", "limit", "expected"),
    [
        (VLLM, [FLAG, "0.22"], {}, None, SMALL),
        (VLLM, ["--gpu_memory_utilization=.5"], {}, None, SMALL),
        ("ours", [f'exec serve \\\r\n  {FLAG} \\\r\n "0.3"; echo'], {}, None, SMALL),
        (VLLM, [f"{FLAG}=$(PART)"], {"PART": " 0.2 "}, None, SMALL),
        (VLLM, [f"{FLAG}=0.2", f"{FLAG}=0.9"], {}, None, None),
        (VLLM, [f"{FLAG}=0.75"], {}, None, None),
        (VLLM, [], {}, None, None),
        (VLLM, [], {}, "40Gi", ABOVE),
        (VLLM, [f"{FLAG}=0.45"], {}, "40Gi", None),
        (VLLM, [f"{FLAG}=0.51"], {}, "40Gi", ABOVE),
        (VLLM, ["--kv-cache-memory-bytes=2G"], {}, "40Gi", None),
        (VLLM, ["--config=/etc/vllm.yaml"], {}, "40Gi", None),
        (VLLM, [f"{FLAG}=$FROM_A_SECRET"], {}, "40Gi", None),
        (VLLM, [f"{FLAG}=1e999999999"], {}, "40Gi", None),
        (TGI, [], {}, "40Gi", ABOVE),
        (TGI, [], {"CUDA_MEMORY_FRACTION": "0.25"}, None, SMALL),
        ("lmsysorg/sglang", ["--mem-fraction-static", "0.8"], {}, "40Gi", ABOVE),
        ("jupyter", ["start-notebook"], {}, "40Gi", None),
    ],
)
def test_only_a_setting_that_is_seen_to_be_wrong_is_warned_of(image, args, env, limit, expected):
    annotations = {"gpu-memory": "20Gi"} | ({"gpu-memory.limit": limit} if limit else {})
    container = {
        "name": "app",
        "image": image,
        "args": args,
        "env": [{"name": k, "value": v} for k, v in env.items()],
    }
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"annotations": annotations},
        "spec": {"containers": [container]},
    }

    warnings = advice_for(pod, lambda entry: None, lambda name: [])

    assert [expected in warning for warning in warnings] == ([True] if expected else [])
    assert not expected or any(re.search(MENTION, text) for text in (image, *args))
    assert all(len(warning) <= 256 for warning in warnings)

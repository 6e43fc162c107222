"""What a user sees when a model cannot be loaded."""

import errno
import json
import re
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import torch

import plugformer
from support import assert_close
from support.peers import both, byte_tokenizer, edit, inputs, rewrite, tiny
from support.runs import write

COMMIT = "a" * 40
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


def helpful(message):
    """Checks that it fits on half of a screen of 80 x 24, and that one of its sentences says what to do."""
    assert sum(len(line) // 80 + 1 for line in message.splitlines()) <= 12, message
    verbs = "Accept|Check|Copy|Correct|Delete|Install|Load|Name|Run|Set|Use|delete|load and save|set"
    assert re.search(rf"[.:,] ({verbs}) ", message), message
    return message


def refusal(cli, source):
    return helpful(cli("generate", f"pretrained={source}", "--prompt", "5", status=2).err)


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    def point(port):
        settings = {"ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False}
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)

    return point


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(401, "RepoNotFound", "not found"), (403, "GatedRepo", "is gated"), (404, "RevisionNotFound", "no revision v2")],
)
def test_a_wrong_id(cli, hub_at, status, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub_at(server.server_port)
        printed = refusal(cli, "someone/model@v2")
        server.shutdown()
    assert "someone/model" in printed and message in printed


def test_no_network(cli, hub_at):
    with socket.socket() as deaf:  # bound and not listening, so it refuses every connection
        deaf.bind(("127.0.0.1", 0))
        hub_at(deaf.getsockname()[1])
        assert "the hub cannot be reached" in refusal(cli, "someone/model")


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts someone/model in an offline cache. `unfetched` is what else the hub lists; None leaves the list out."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    entry = tmp_path / "models--someone--model"

    def fill(architecture, unfetched):
        tiny(architecture, snapshot := entry / "snapshots" / COMMIT, vocab_size=260)
        byte_tokenizer(snapshot)
        write(entry / "refs/main", COMMIT)
        if unfetched is not None:
            for name in unfetched:
                (snapshot / name).unlink(missing_ok=True)
            names = [*(path.name for path in snapshot.iterdir()), *unfetched]
            listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "b" * 40} for name in names}}
            write(entry / "trees" / f"{COMMIT}.json", json.dumps(listing))
        return snapshot

    return fill


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("GPT2LMHeadModel", "generation_config.json"),
        ("GPT2LMHeadModel", "tokenizer_config.json"),
        ("BertModel", "modules.json"),
        ("ViTModel", "preprocessor_config.json"),
    ],
)
def test_a_cache_that_lacks_some_settings_is_refused_offline(cached, architecture, name):
    snapshot = cached(architecture, [name])
    with pytest.raises(plugformer.CheckpointError, match=f"lacks {name} of someone/model") as refused:
        plugformer.load("someone/model")
    assert f"pretrained={snapshot}" in str(refused.value)


def test_a_model_with_no_head_is_pooled_by_default_only_if_it_is_known_to_say_nothing_else(cached):
    snapshot = cached("BertModel", None)
    with pytest.raises(plugformer.CheckpointError, match=r"lacks modules\.json"):
        plugformer.load("someone/model")
    head = plugformer.load(snapshot).spec.head
    write(marker := snapshot.parents[1] / ".no_exist" / COMMIT / "modules.json", "")
    assert plugformer.load("someone/model").spec.head == head
    marker.unlink()
    cached("BertModel", [])
    assert plugformer.load("someone/model").spec.head == head


@pytest.mark.parametrize(("revision", "unfetched"), [("", ["merges.txt"]), (f"@{COMMIT}", ["merges.txt"]), ("", None)])
def test_a_cache_that_lacks_only_needless_files_serves_offline(cli, cached, revision, unfetched):
    snapshot = cached("GPT2LMHeadModel", unfetched)
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(plugformer.load(f"someone/model{revision}")(ids).logits, plugformer.load(snapshot)(ids).logits)
    assert "is not in the cache" in refusal(cli, "someone/model@v2")
    (snapshot / "model.safetensors").unlink()
    assert "is not in the cache" in refusal(cli, f"someone/model{revision}")


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device"),
        PermissionError(errno.EACCES, "Permission denied"),
        RuntimeError("Data processing error: IO Error: No space left on device (os error 28)"),
    ],
)
def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(cli, monkeypatch, error):
    def download(*arguments, **named):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    printed = refusal(cli, "someone/model")
    assert f"cannot be stored in {huggingface_hub.constants.HF_HUB_CACHE} ({error})" in printed


def test_paths_that_hold_no_model(cli, tmp_path):
    (tmp_path / "file").touch()
    assert "there is no folder" in refusal(cli, tmp_path / "missing")
    assert "is a file" in refusal(cli, tmp_path / "file")
    assert "no config.json" in refusal(cli, tmp_path)


def test_a_missing_extra(cli, tmp_path, monkeypatch):
    tiny("GPT2LMHeadModel", tmp_path / "theirs")
    byte_tokenizer(tmp_path / "theirs")
    plugformer.save(plugformer.load(tmp_path / "theirs", "vocab_size=260"), tmp_path / "ours")
    monkeypatch.setitem(sys.modules, "transformers", None)
    for source in ("theirs", "someone/model"):
        assert "pip install 'plugformer[hf]'" in refusal(cli, source)
    assert "plugformer[hf]" in cli("export", "pretrained=ours", "out=new", status=2).err
    assert cli("generate", "pretrained=ours", "max_new_tokens=1", "--prompt", "hi").out.startswith("hi")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"])
def test_a_truncated_file(cli, tmp_path, name):
    tiny("GPT2LMHeadModel", tmp_path)
    byte_tokenizer(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    assert name.removesuffix(".json") in refusal(cli, tmp_path)


def test_a_missing_shard_and_pickled_weights(cli, tmp_path):
    theirs = tiny("GPT2LMHeadModel", tmp_path / "pickled")
    theirs.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    (shard := max((tmp_path / "shards").glob("*.safetensors"))).unlink()
    assert f"{shard.name} is missing" in refusal(cli, "shards")
    (tmp_path / "pickled/model.safetensors").unlink()
    torch.save(theirs.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    assert "never read" in refusal(cli, "pickled")


@pytest.mark.parametrize(
    ("architecture", "file", "changes", "named"),
    [
        ("GPT2LMHeadModel", "config", {"model_type": "mamba"}, "model_type='mamba'"),
        ("GPT2LMHeadModel", "config", {"activation_function": "mish"}, "activation_function='mish'"),
        ("GPT2LMHeadModel", "config", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("GPT2LMHeadModel", "config", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("GPT2LMHeadModel", "config", {"n_layer": "two"}, "n_layer"),
        ("GPT2LMHeadModel", "config", {"n_layer": 3}, "missing: transformer.h.2."),
        ("GPT2LMHeadModel", "config", {"n_layer": 1}, "left over: transformer.h.1."),
        ("GPT2LMHeadModel", "config", {"n_inner": 7}, "mlp.c_"),
        ("LlamaForCausalLM", "config", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ("BertForMaskedLM", "config", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("GPTNeoXForCausalLM", "config", {"rope_scaling": LONGROPE}, "rope_type='longrope'"),
        ("Gemma3ForCausalLM", "config", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("Qwen3ForCausalLM", "config", {"layer_types": ["chunked_attention"] * 2}, "layer_types='chunked_attention'"),
        ("Qwen2ForCausalLM", "config", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("MixtralForCausalLM", "config", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("MixtralForCausalLM", "config", {"num_local_experts": 5}, r"missing: .*experts\.4\.w1"),
        ("LlamaForCausalLM", "config", {"auto_map": {"AutoModel": "modeling.Model"}}, "auto_map"),
        ("DeepseekV3ForCausalLM", "config", {"scoring_func": "softmax"}, "scoring_func"),
        ("DeepseekV3ForCausalLM", "config", {"q_lora_rank": None, "attention_bias": True}, "attention_bias"),
        ("Qwen3NextForCausalLM", "config", {"hidden_act": "gelu"}, "hidden_act"),
        ("Mamba2ForCausalLM", "config", {"hidden_act": "relu"}, "hidden_act"),
        ("NemotronHForCausalLM", "config", {"mamba_hidden_act": "relu"}, "mamba_hidden_act"),
        ("NanoChatForCausalLM", "config", {"rope_scaling": {"type": "yarn", "factor": 2.0}}, "rope_type='yarn'"),
        ("ModernBertForSequenceClassification", "config", {}, "ModernBertForSequenceClassification"),
        ("BertForMaskedLM", "config", {"is_decoder": True}, "is_decoder"),
        ("BertForQuestionAnswering", "config", {}, "BertForQuestionAnswering"),
        ("ViTModel", "preprocessor_config", {"size": {"shortest_edge": 8}}, "shortest_edge"),
    ],
)
def test_what_is_unsupported_is_named(architecture, file, changes, named, tmp_path):
    tiny(architecture, tmp_path)
    edit(tmp_path / f"{file}.json", **changes)
    with pytest.raises(plugformer.CheckpointError, match=named) as refused:
        plugformer.load(tmp_path)
    helpful(str(refused.value))


MANY = [f"model.layers.{layer}.mlp.experts.{expert}" for layer in range(60) for expert in range(256)]


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("config", {"num_hidden_layers": 60, "num_local_experts": 256}, r"missing: .* and 46,\d+ more"),
        ("config", {"quantization_config": {"quant_method": "awq", "modules_to_not_convert": MANY}}, "awq"),
        ("config", {"quantization_config": {"ignore": MANY}}, "quantization_config"),
        ("config", {"model_type": "unheard_of"}, "plugformer list family"),
        ("config", {"model_type": MANY}, "model_type"),
        ("config", {"architectures": ["x" * 9999]}, "architectures"),
        ("config", {"pruned_heads": dict.fromkeys(range(60), [*range(64)])}, "pruned_heads"),  # noqa: RUF024
        ("config", {"hidden_size": MANY}, "hidden_size"),
        ("config", {"rope_parameters": {"rope_type": "x" * 9999}}, "rope_type"),
        ("modules", [{"type": name} for name in MANY], "modules.json"),
        ("modules", [MANY], "missing or invalid"),
        ("model.safetensors.index", {"weight_map": {name: name for name in MANY}}, "is missing"),
        ("model.safetensors.index", {"weights": MANY}, "no weight_map"),
        ("tokenizer", {"model": MANY}, "tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_stays_short_however_large_the_model(cli, tmp_path, file, content, named):
    tiny("Qwen3MoeForCausalLM", tmp_path)
    if file == "config":
        edit(tmp_path / "config.json", **content)
    else:
        (tmp_path / "model.safetensors").unlink()
        write(f"{file}.json", json.dumps(content))
    assert re.search(named, refusal(cli, tmp_path))


@pytest.mark.parametrize("name", ["plugformer.json", "model.safetensors", "other weights"])
def test_a_damaged_checkpoint_of_our_own(cli, tmp_path, name):
    plugformer.save(plugformer.build("dim=16", "depth=9", "vocab_size=9"), tmp_path)
    if name == "other weights":
        rewrite(tmp_path, lambda stored: {f"other.{key}": tensor for key, tensor in stored.items()})
    else:
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    assert ("do not fit" if name == "other weights" else name) in refusal(cli, tmp_path)


def test_a_sentence_model_with_another_module(tmp_path):
    tiny("BertModel", tmp_path)
    modules = [{"path": "", "type": f"models.{kind}"} for kind in ("Transformer", "Pooling", "Dense")]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(plugformer.CheckpointError, match="Dense"):
        plugformer.load(tmp_path)


def test_old_buffers_are_ignored_and_a_tied_copy_is_checked(tmp_path):
    theirs = tiny("GPT2LMHeadModel", tmp_path)
    extras = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "lm_head.weight": theirs.lm_head.weight.detach()}
    rewrite(tmp_path, lambda stored: {name.removeprefix("transformer."): t for name, t in stored.items()} | extras)
    assert_close(*both(plugformer.load(tmp_path), theirs, inputs(theirs.config)), 1e-4)
    rewrite(tmp_path, lambda stored: stored | {"lm_head.weight": torch.ones(50, 32)})
    with pytest.raises(plugformer.CheckpointError, match=r"lm_head\.weight differs"):
        plugformer.load(tmp_path)


def test_a_sentence_model_refuses_more_than_its_own_length_or_truncates_there(cli, caplog):
    tiny("BertModel", "model", vocab_size=260)
    byte_tokenizer("model", framed=True)
    modules = [{"path": path, "type": f"models.{kind}"} for kind, path in (("Transformer", ""), ("Pooling", "pool"))]
    write("model/modules.json", json.dumps(modules))
    write("model/pool/config.json", '{"pooling_mode_mean_tokens": true}')
    write("model/sentence_bert_config.json", '{"max_seq_length": 12}')
    plugformer.save(plugformer.load("model"), "saved")
    cli("export", "pretrained=saved", "out=exported")

    def vector(source, text, *flags):
        caplog.clear()
        return json.loads(cli("predict", f"pretrained={source}", "--json", "--prompt", text, *flags).out)["vector"]

    text = "ten tokens, and many more"
    for source in ("model", "saved", "exported"):
        usual = vector(source, text[:10])
        assert not caplog.text
        assert "trained on at most 12" in cli("predict", f"pretrained={source}", "--prompt", text, status=2).err
        assert vector(source, text, "--truncate") == usual

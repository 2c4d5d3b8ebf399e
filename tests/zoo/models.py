"""Tiny models of transformers' architectures, made by one way of shrinking their default configs."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# Beside those: the family, and the class that gives it a loss.
OTHERS = {
    "encoder": ("AutoModelForMaskedLM", "bert roberta distilbert albert electra deberta-v2 modernbert mpnet"),
    "encoder-decoder": ("AutoModelForSeq2SeqLM", "t5 mt5 bart pegasus marian m2m_100"),
    "vision": ("AutoModelForImageClassification", "vit beit dinov2 siglip"),
    "speech": ("AutoModelForSpeechSeq2Seq", "whisper speech_to_text"),
    "audio": ("AutoModelForAudioClassification", "wav2vec2 hubert"),
    "multimodal": ("AutoModelForImageTextToText", "llava paligemma gemma3"),
}
NAMES = [*CAUSAL, *(f"{family}/{kind}" for family, (_, kinds) in OTHERS.items() for kind in kinds.split())]

WORDS, ROWS, LENGTH, IMAGE, PATCH, IMAGE_TOKEN = 131, 4, 8, 16, 8, 130
_MOST_PARAMETERS = 3_000_000
_SIZES = {
    WORDS: """vocab_size vocab_size_per_layer_input decoder_vocab_size shape_vocab_size
        pronunciation_vocab_size""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
        num_layers_per_stack num_encoder_layers depth num_key_value_heads num_kv_heads num_experts_per_tok
        moe_topk moe_k top_k top_k_experts linear_num_key_heads num_conv_pos_embedding_groups
        swa_num_key_value_heads""",
    32: """hidden_size n_embd d_model dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        lru_width attention_hidden_size input_embedding_size output_embedding_size projection_dim
        pooler_hidden_size cross_attention_hidden_size conv_channels classifier_proj_size""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_value_heads rotary_dim zero_expert_num index_n_heads
        index_topk num_conv_pos_embeddings swa_num_attention_heads""",
    8: """head_dim d_kv d_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim linear_key_head_dim
        linear_value_head_dim state_size mamba_d_state ssm_state_size mamba_d_head mamba_head_dim
        mamba_n_heads mamba_num_heads n_mamba_heads mamba_chunk_size chunk_size hidden_size_per_layer_input
        global_head_dim swa_head_dim num_mel_bins input_feat_per_channel patch_size""",
    16: "kv_lora_rank q_lora_rank o_lora_rank index_head_dim image_size",
    64: """intermediate_size ffn_dim n_inner d_ff dff d_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size
        hidden_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size dim_ff
        intermediate_size_mlp expert_ffn_hidden_size moe_shared_expert_intermediate_size mamba_d_ssm
        dense_intermediate_size max_position_embeddings n_positions max_source_positions
        max_target_positions max_seq_len""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# Tried in turn, for architectures in which some sizes must match.
_VARIANTS = [
    {},
    {"num_key_value_heads": 4, "num_kv_heads": 4},
    {"num_heads": 8},
    {"head_dim": 8, "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "pad_token_id": 1},
    {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 1, "n_shared_experts": 1},
]


def build(name):
    """A model with random weights, and a batch that it takes. Raises if transformers cannot run it so."""
    family, _, kind = name.rpartition("/")
    auto_class = auto_class_of(name)
    errors = []
    for variant in _VARIANTS:
        try:
            return _build(family, auto_class, _shrunk(transformers.AutoConfig.for_model(kind), variant))
        except Exception as error:
            errors.append(error)
    raise errors[0]


def auto_class_of(name):
    family = name.rpartition("/")[0]
    return getattr(transformers, OTHERS[family][0] if family else "AutoModelForCausalLM")


def _build(family, auto_class, config):
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    assert size < _MOST_PARAMETERS, f"it still has {size:,} parameters"
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # Zeros and ones would hide tensors that are swapped.
        for param in model.parameters():
            param.add_(torch.randn_like(param), alpha=0.05)
    batch = _batch(family, model)
    loss = model.train()(**batch).loss
    loss.backward()
    assert loss.isfinite(), f"its loss is {loss}"
    model.zero_grad()
    return model, batch


def _shrunk(config, variant):
    return type(config).from_dict(_shrink(config.to_dict(), variant))


def _shrink(values, variant):
    depth = next((values[name] for name in _DEPTHS if isinstance(values.get(name), int)), None)
    small = {}
    for name, value in values.items():
        size = variant.get(name, _SMALL.get(name))
        if name == "per_layer_config" and value:
            value = {1: _shrink(value[max(value, key=int)], variant)}
        elif isinstance(value, dict) and name.endswith("config"):
            value = _shrink(value, variant)
        elif size is not None and (type(value) is int or (value is None and name in variant)):
            value = size if value is None or value > 0 else value
        elif name in ("image_token_id", "image_token_index"):
            value = IMAGE_TOKEN
        elif name.endswith(("_token_id", "_index")) and _is_beyond_vocabulary(value):
            value = 1 if "pad" in name else 2
        elif isinstance(value, list) and len(value) == depth and depth > 2:
            # One layer of each of the first two kinds.
            value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
            value = [size] * 2 if size and type(value[0]) is int else value
        elif name in ("out_features", "out_indices"):
            continue
        elif name == "conv_dim":
            value = [8] * len(value)
        small[name] = value
    if "qk_head_dim" in small:
        small["qk_head_dim"] = 16
    if "mm_tokens_per_image" in small:
        small["mm_tokens_per_image"] = (IMAGE // PATCH) ** 2
    if small.get("is_encoder_decoder"):
        small.setdefault("decoder_start_token_id", 0)
    return small


def _is_beyond_vocabulary(value):
    return any(type(one) is int and one >= WORDS for one in (value if isinstance(value, list) else [value]))


def _batch(family, model):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, IMAGE_TOKEN, (ROWS, LENGTH), generator=generator)
    labels = ids.clone()
    labels[0, -3:] = -100  # The ranks get unequal numbers of labels.
    images = torch.randn(ROWS, 3, IMAGE, IMAGE, generator=generator)
    classes = torch.arange(ROWS) % 2
    if family == "vision":
        return {"pixel_values": images, "labels": classes}
    if family == "audio":
        return {"input_values": torch.randn(ROWS, 6400, generator=generator), "labels": classes}
    if family == "speech":
        is_whisper = model.config.model_type == "whisper"
        features = torch.randn(ROWS, *((8, 128) if is_whisper else (32, 8)), generator=generator)
        return {"input_features": features, "labels": labels}
    batch = {"input_ids": ids, "attention_mask": (labels != -100).long(), "labels": labels}
    takes = inspect.signature(model.forward).parameters
    if family == "multimodal":
        ids[:, : (IMAGE // PATCH) ** 2], labels[:, : (IMAGE // PATCH) ** 2] = IMAGE_TOKEN, -100
        batch["pixel_values"] = images
    if "pixel_values" in takes and "token_type_ids" in takes:
        batch["token_type_ids"] = (ids == IMAGE_TOKEN).long()
    return {**batch, "use_cache": False} if "use_cache" in takes else batch

"""A checkpoint with random weights, and tokenizers that are trained on a few lines."""

import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = ["the quick brown fox jumps over the lazy dog", "once upon a time there was a user"]
SPECIAL = ["<s>", "</s>", "<|turn|>"]
CONTEXT = 160
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}
<|turn|>{{ message.role }}: {{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"""


def byte_level():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _trained(tokenizer, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def sentencepiece():
    """As Llama 2's: a space is put first and stripped again, and rare characters are bytes."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    definition = json.loads(_trained(tokenizer).to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    definition["model"]["byte_fallback"], definition["pre_tokenizer"] = True, None
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def _trained(tokenizer, **options):
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, show_progress=False, **options)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def wrapped(backend):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save(folder):
    """Give the model and the tokenizer, whose file asks for truncation and padding."""
    backend = byte_level()
    backend.enable_truncation(4)
    backend.enable_padding(length=32)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=backend.get_vocab_size(),
        num_hidden_layers=1,
        max_position_embeddings=CONTEXT,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=1,
        **sizes,
    )
    parts = transformers.LlamaForCausalLM(config).eval(), wrapped(backend)
    for part in parts:
        part.save_pretrained(folder)
    return parts

"""Tiny random vision-language models with their published chat templates, and plain transformers as the reference."""

import io
import json
from dataclasses import replace
from functools import cache

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from longrein.algorithms.examples import Example
from longrein.core.chat import Request
from longrein.core.engine import Model
from longrein.core.episode import Call
from longrein.core.images import Image, concatenated
from longrein.gateway.template import ChatTemplate
from tests.records import sample
from tests.scripted import write_tokenizer
from tests.tiny import _COMMON, TREE

KINDS = ("idefics3", "qwen3_5")
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_SPECIAL = {"idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", *_TILES]}


def picture(seed, width=24, height=16):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(pixels, format="PNG", **options):
    pixels.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def image(seed, *size):
    return Image.of(encoded(picture(seed, *size)))


def write_vision_model(kind, folder, **changes):
    """SmolVLM cuts a picture into up to 5 tiles of 4 tokens, and Qwen 3.5 has a token for 8 by 8 pixels."""
    tokenizer = write_tokenizer(folder, "smolvlm" if kind == "idefics3" else "qwen3_5_nothink")
    tokenizer.add_tokens(_SPECIAL.get(kind, []), special_tokens=True)
    tokenizer.save_pretrained(folder)
    id_of, text = tokenizer.convert_tokens_to_ids, {**_COMMON, "vocab_size": len(tokenizer), "attention_dropout": 0.0}
    if kind == "idefics3":
        tower = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        tower |= {"image_size": 16, "patch_size": 4}
        text |= {"model_type": "llama", **changes}
        own = {"image_token_id": id_of("<image>"), "scale_factor": 2, "pad_token_id": 0}
        processor = {"image_processor_type": "Idefics3ImageProcessor", "processor_class": "Idefics3Processor"}
        processor |= {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        (folder / "processor_config.json").write_text('{"image_seq_len": 4, "processor_class": "Idefics3Processor"}')
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": tokenizer.chat_template}))
    else:
        text |= {**TREE[f"{kind}_text"], "head_dim": 16, **changes}
        rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 16 / text["head_dim"]}
        text["rope_parameters"] = rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
        tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 16}
        tower |= {"patch_size": 4, "out_hidden_size": text["hidden_size"]}
        names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
        own = {f"{key}_token_id": id_of(f"<|{name}|>") for key, name in names.items()}
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen3VLProcessor"}
        processor |= {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=tower, **own)
    module = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.add_(0.2 * torch.randn_like(parameter) - 5 * name.endswith("A_log"))
    module.save_pretrained(folder)
    return Model(folder, len(tokenizer), 4096, "cpu", "fp32", folder.parent)


def template_of(model):
    return _template(model.folder, json.dumps(dict(model.processor_args)))


@cache
def _template(folder, arguments):
    return ChatTemplate(folder, processor_args=json.loads(arguments), sees_images=True)


def user(*parts):
    return {"role": "user", "content": concatenated(parts)}


def conversations():
    """Siblings that differ only in their pixels, a repeated image, a dropped one, other shapes, and none at all."""
    one, other, tall, said = image(1), image(2), image(3, 16, 40), {"role": "assistant", "content": "hello"}
    return [
        [user("no image")],
        [user(one, "the")],
        [user(other, "the")],
        [user(one, "the"), said, user("call", tall, other)],
        [user(one, "the"), said, user("call", tall, one)],
        [user("the"), said, user("call", tall, one)],
    ]


def image_batch(model, chats=None):
    """Some replies hold the placeholder, which is then an ordinary token."""
    rng, batch = np.random.default_rng(0), []
    for number, messages in enumerate(chats or conversations()):
        prompt, images = template_of(model).prompt(Request(messages))
        reply = [*rng.integers(0, 200, 3), *(each.placeholder for each in images[1:2]), 5]
        call = Call(prompt, sample(reply, -rng.uniform(2, 7, len(reply))), 1.0, messages, images=images)
        batch.append(Example(call, rng.normal(), rng.uniform(0.5, 1), episode=number))
    return batch


class Plain:
    """The whole stock model, which is given pixels. It does its own merging, and its own positions."""

    def __init__(self, model, folder=None):
        self.module = AutoModelForImageTextToText.from_pretrained(folder or model.folder, dtype=torch.float32).eval()
        name = (
            "Idefics3ImageProcessorPil" if "idefics3" in self.module.config.model_type else "Qwen2VLImageProcessorPil"
        )
        self._processor = getattr(transformers, name).from_pretrained(model.folder, **model.processor_args)
        self._vocabulary = model.vocabulary

    def logprobs(self, prompt, images, reply):
        tokens = torch.from_numpy(np.concatenate([prompt, reply])).long()
        fed, placeholder = tokens[None, :-1].clone(), self.module.config.image_token_id
        # The model would take a sampled placeholder for an image's, so its embedding is put in by hand.
        is_sampled = (fed == placeholder) & (torch.arange(fed.shape[1]) >= len(prompt))
        fed[is_sampled], embed = 0, self.module.get_input_embeddings()
        inputs = dict(self._processor([each.image.pixels() for each in images], return_tensors="pt")) if images else {}
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (fed == placeholder).int()
        self.module.model.rope_deltas = None
        with embed.register_forward_hook(
            lambda *seen: seen[2].where(~is_sampled[..., None], embed.weight[placeholder])
        ):
            logits = self.module(input_ids=fed, **inputs, use_cache=False).logits[0, len(prompt) - 1 :]
        return logits[:, : self._vocabulary].log_softmax(-1).gather(1, tokens[len(prompt) :, None])[:, 0]

    def expected(self, batch):
        """Give the logprobs, and the gradient of PPO's loss by the names of the text model's weights."""
        self.module.zero_grad()
        logprobs = []
        for example in batch:
            own = self.logprobs(example.call.prompt, example.call.images, example.call.reply.ids)
            behaviour = (own.detach() - torch.from_numpy(example.call.reply.logprobs)).exp().clamp(max=2)
            (-example.weight * example.advantage * behaviour * own).sum().backward()
            logprobs.append(own.numpy(force=True))
        weights = [
            *self.module.get_decoder().named_parameters("model"),
            *self.module.lm_head.named_parameters("lm_head"),
        ]
        return np.concatenate(logprobs), {name: weight.grad for name, weight in weights if weight.grad is not None}

    @torch.no_grad()
    def gaps(self, prompt, images, sample):
        return np.abs(self.logprobs(prompt, images, sample.ids).numpy() - sample.logprobs)


def with_args(model, **arguments):
    return replace(model, processor_args=arguments)

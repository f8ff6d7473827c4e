"""What a small model replies when it is called from Python."""

import megaweave.hf
from hf.saved import TEMPLATE, save_model


def save_chat_model(folder):
    return save_model(folder, "olmoe", TEMPLATE, max_position_embeddings=1 << 20)


def reply(folder, messages, count):
    model, tokenizer = megaweave.hf.load(folder), megaweave.hf.load_tokenizer(folder)
    call = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**call, max_new_tokens=count)[0, call["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


def user(text):
    return {"role": "user", "content": text}

"""A SentencePiece model in the format of Hugging Face's `tokenizers`, for onnxruntime-genai."""

from typing import Any

_SPACE = "▁"


def as_tokenizer(proto: bytes) -> dict[str, Any]:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    model, kinds = ModelProto.FromString(proto), ModelProto.SentencePiece
    pieces, trainer = model.pieces, model.trainer_spec
    has_prefix = model.normalizer_spec.add_dummy_prefix
    if trainer.model_type == TrainerSpec.BPE:
        ids = {each.piece: i for i, each in enumerate(pieces)}
        # SentencePiece joins the neighbours that make the piece of the highest score.
        ranked = sorted((p for p in pieces if p.type == kinds.NORMAL), key=lambda p: -p.score)
        splits = ((p.piece[:i], p.piece[i:]) for p in ranked for i in range(1, len(p.piece)))
        merges = [[left, right] for left, right in splits if left in ids and right in ids]
        rules = {"type": "BPE", "vocab": ids, "merges": merges, "fuse_unk": True}
        rules["unk_token"] = pieces[trainer.unk_id].piece
    else:
        scores = [[each.piece, each.score] for each in pieces]
        rules = {"type": "Unigram", "vocab": scores, "unk_id": trainer.unk_id}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": i, "content": each.piece, "special": each.type != kinds.USER_DEFINED, **flags}
        for i, each in enumerate(pieces)
        if each.type in (kinds.CONTROL, kinds.UNKNOWN, kinds.USER_DEFINED)
    ]
    normalizers = [{"type": "Prepend", "prepend": _SPACE}] * has_prefix + [_replacing(" ", _SPACE)]
    decoders = [_replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": rules | {"byte_fallback": trainer.byte_fallback},
    }


def _replacing(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}

"""A tokenizer for tiny models, since trainers need one."""

import tokenizers
import transformers


def save_tokenizer(folder):
    symbols = ["<unk>", "<pad>", "</s>", *"0123456789 +=abcdefghijklmnop"]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", pad_token="<pad>", eos_token="</s>"
    ).save_pretrained(folder)

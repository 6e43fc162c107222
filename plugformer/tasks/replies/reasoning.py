"""A reply's reasoning has two forms: the field `reasoning_content`, or inline in its content between think tags."""

from plugformer.registry.contracts.tokenizer import THINK, THINK_END, Message


def in_field(message: Message) -> Message:
    """The message with a thought that opens its content moved to the field. Line ends at the tags belong to them."""
    thought, end, answer = message["content"].partition(THINK_END)
    # Where the opening tag was in a model's prompt, its reply has only the closing one, at the start of a line.
    opens = thought.lstrip().startswith(THINK) if THINK in thought else thought.endswith("\n")
    if message["role"] != "assistant" or not (opens and end):
        return message
    thoughts = [message.get("reasoning_content", ""), thought.lstrip().removeprefix(THINK).strip("\n")]
    reasoning = "\n".join(dict.fromkeys(filter(str.strip, thoughts)))
    return message | {"content": answer.lstrip("\n")} | ({"reasoning_content": reasoning} if reasoning else {})


def inline(message: Message) -> Message:
    """The message with the field moved into its content."""
    if "reasoning_content" not in message:
        return message
    rest = dict(in_field(message))
    reasoning = rest.pop("reasoning_content")
    return rest | {"content": f"{THINK}{reasoning}{THINK_END}{rest['content']}"}

"""Recognises a request to read, in English or Chinese, and the destructive tools that must not be its first choice."""

import re

from reach.domain.routing.tokenization import split_identifier
from reach.domain.routing.types import RoutingEntry

_VERBS = "delete|remove|destroy|purge|erase|wipe|cancel|void|revoke|terminate"
_CHINESE_VERBS = "删除|移除|清除|清空|销毁|取消|撤销|作废|注销"
_DESTRUCTIVE_NAME = re.compile(rf"\b({_VERBS})s?\b|{_CHINESE_VERBS}")

_POLITE_PREFIX = (
    r"(?:(?:hi|hey|hello|ok|okay|so|and|also|now|just|please|pls|kindly|quick question|(?:can|could|would|will) you"
    r"|(?:can|could|may) (?:i|we)|(?:i|we)(?: would|'d)? (?:want|need|like) to|let me|let's|help me)\W+)*"
)
_READ_OPENING = re.compile(
    rf"\W*{_POLITE_PREFIX}"
    r"(?:(?:what|which|who|whom|whose|when|where|why|how|is|are|was|were|am|did|does|has|had)(?:n't|s)?"
    r"|(?:do|have) (?:i|we|you|they|any|the)|any|anyone|anything|(?:details?|status|info|history) (?:of|on|for|about)"
    r"|show|list|display|view|see|know|read|fetch|retrieve|find|search|count|check|tell me|give me|describe"
    r"|get(?! rid| \w+(?: \w+)? (?:off|out)\b)|look|pull up|bring up|open|download"
    r"|load|export|summari[sz]e|break down|my|our|all|every(?:thing)?|past|recent|latest|current)\b"
)
_QUESTION = re.compile(r"(?!.*\b(?:can|could|would|will|please|pls)\b).*\?$")
# The base form of a verb asks for the action, unless the text asks who did it or whether it was done.
_DESTRUCTIVE_ACTION = re.compile(
    rf"\b(?:{_VERBS}|drop|clear|discard|scrap|trash|bin|kill|unlink|unassign|detach|withdraw|get rid"
    r"|(?:take|throw|tear) (?:\w+ ){0,3}(?:off|out|away|down)|no longer|any ?more|can go)\b"
)
_PAST_QUESTION = re.compile(r"\b(?:did|didn't) (?:(?!and |then |so )[^,;.?!])*")

_CHINESE_READ = re.compile(
    r"什么|啥|哪|谁|多少|多久|几|是否|是不是|有没有|怎么样|如何了|查|看|列出|列一下|拉一下|导出|统计|列表|显示|搜|找|获取|告诉我|详情|吗|呢|了没"
    r"|^我们?的|(?:没有|信息|情况|历史|明细|状态)\W*$"
)
_CHINESE_ACTION = re.compile(
    rf"(?<![被已])(?<!已经)(?:{_CHINESE_VERBS}|删掉|删(?![除掉])|去掉|拿掉|清掉|撤掉|移出|踢出|解除|解绑|退出|吊销|停掉|移走)(?![的过]|了?(?:没|哪|什么|多少))|不要了"
)
_CHINESE_PAST_QUESTION = re.compile(r"(?:谁|是否|是不是|有没有|为什么|什么时候)[^,;。?!]*|^[^把帮请能可,;。]*了吗")


def is_destructive(entry: RoutingEntry) -> bool:
    if not entry.writes:
        return False
    names = f"{split_identifier(entry.tool_id)} | {entry.name.casefold()}"
    return entry.deletes or entry.method == "DELETE" or _DESTRUCTIVE_NAME.search(names) is not None


def is_read_request(text: str) -> bool:
    """Return whether the normalized `text` is a question or asks to see something, and asks to destroy nothing."""
    text = text.casefold().replace("’", "'")
    if not (_READ_OPENING.match(text) or _CHINESE_READ.search(text) or _QUESTION.match(text)):
        return False
    request = _CHINESE_PAST_QUESTION.sub("", _PAST_QUESTION.sub("", text))
    return not (_DESTRUCTIVE_ACTION.search(request) or _CHINESE_ACTION.search(request))

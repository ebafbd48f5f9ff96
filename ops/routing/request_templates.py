"""Rewords an operation's summary as English and Chinese requests, for training.

The templates and glossary.tsv (word, Chinese translations, English synonyms) are model-written.
"""

import random
import re
from functools import cache
from pathlib import Path

from reach.domain.routing.tokenization import split_identifier

VERBS_BY_ACTION = {
    "get": "get retrieve return show fetch view read describe inspect obtain display load lookup",
    "list": "list enumerate browse index",
    "search": "search find query filter",
    "count": "count",
    "create": "create post insert make new",
    "add": "add attach assign associate link",
    "update": "update edit change modify patch put set replace",
    "delete": "delete destroy purge erase",
    "remove": "remove detach unassign unlink",
}
ACTIONS = {verb: action for action, verbs in VERBS_BY_ACTION.items() for verb in verbs.split()}
# {x} is the object, {xs} its plural, {id} an identifier or a name, {field} and {value} an attribute and its value.
TEMPLATES = {
    "get": (
        "show {x} {id}|pull up {x} {id}|open {x} {id}|details of {x} {id}|what's in {x} {id}?|look up {x} {id}"
        "|what is the {field} of {x} {id}?|tell me about the {id} {x}|{x} {id}|when was {x} {id} created?"
        "|let me see the {x}|what's the {x}?|check {x} {id}|is {x} {id} still active?|who owns {x} {id}?"
        "|what does the {id} {x} look like|info on that {x}|was {x} {id} changed recently?",
        "查一下{x}{id}|看看{id}这个{x}|{x}{id}的详情|{x}{id}的{field}是什么|打开{x}{id}|{id}这个{x}是什么情况|我想看这个{x}",
    ),
    "list": (
        "list {xs}|show all {xs}|what {xs} do we have?|which {xs} are there?|all our {xs}|give me every {x}"
        "|any {xs}?|are there any {xs} {when}?|{xs} {when}|which {xs} were added {when}?|overview of the {xs}"
        "|what are the {xs}?|show me the {xs}|do we have {xs} yet?|which {xs} exist",
        "列出所有{x}|有哪些{x}|我们都有什么{x}|{x}列表|看一下全部{x}|{when}的{x}有哪些|把{x}都列出来|有没有{x}",
    ),
    "search": (
        "find {xs} matching {name}|search {xs} for {name}|is there a {x} called {name}?|look for {xs} about {name}"
        "|which {xs} mention {name}?|any {x} with {name} in the {field}?",
        "搜索{name}相关的{x}|找一下叫{name}的{x}|有没有包含{name}的{x}|搜{x}",
    ),
    "count": ("how many {xs} are there?|number of {xs}|total {xs} {when}", "有多少{x}|{x}一共几个|统计{x}数量"),
    "create": (
        "create a {x}|new {x} for {name}|set up a {x} called {name}|make a {x}|add a new {x}|I need a new {x}"
        "|start a {x} named {name}|raise a {x} for {name}|register {name} as a {x}|record a {x}, {field} {value}"
        "|open a new {x}|put in a {x} for {name}|we need another {x}|log a {x}",
        "新建一个{x}|创建{x}，名字叫{name}|给{name}建个{x}|加一个新的{x}|新增{x}|录入一条{x}|帮{name}开一个{x}",
    ),
    "add": (
        "add {x}|put {x}|attach {x}|add {name} as {x}|include {x}|link {x}|add one more {x}",
        "添加{x}|加上{x}|把{name}加为{x}|增加一个{x}",
    ),
    "update": (
        "change the {field} of {x} {id} to {value}|edit {x} {id}|rename {x} {id} to {name}|update {x} {id}"
        "|set {x} {id}'s {field} to {value}|fix the {field} on {x} {id}|{x} {id} has the wrong {field}, make it {value}"
        "|the {field} of {x} {id} should be {value}|modify the {x}|correct the {id} {x}|switch the {x} to {value}",
        "修改{x}{id}|把{x}{id}的{field}改成{value}|更新一下{x}|{x}{id}改名为{name}|{x}的{field}写错了，应该是{value}|调整{x}",
    ),
    "delete": (
        "delete {x} {id}|get rid of {x} {id}|remove the {id} {x}|we don't need {x} {id} any more|drop {x} {id}"
        "|trash that {x}|{x} {id} was a mistake, bin it|wipe the {x}|scrap the {id} {x}|erase {x} {id} for good",
        "删除{x}{id}|把{id}这个{x}删掉|{x}{id}不要了|去掉这个{x}|清除{x}|删了{x}{id}",
    ),
    "remove": (
        "remove {x}|take off {x}|take {x} out|drop {x}|detach {x}|get rid of {x}|unlink {x}",
        "移除{x}|把{x}去掉|拿掉{x}|把{x}移出去",
    ),
}
# Other verbs: English synonyms, then Chinese ones.
OTHER_VERBS = {
    "accept": ("agree to|say yes to", "接受|同意"),
    "activate": ("turn on|switch on", "激活|启用"),
    "approve": ("sign off|OK", "批准|审批通过"),
    "archive": ("shelve|put away", "归档"),
    "calculate": ("work out|compute|how much is", "计算|算一下"),
    "cancel": ("call off|abort|stop|void", "取消|撤销"),
    "check": ("verify|look at", "检查|核对"),
    "clear": ("empty|wipe", "清空"),
    "clone": ("duplicate|make a copy of", "克隆|复制"),
    "close": ("shut|wrap up", "关闭"),
    "complete": ("finish|wrap up", "完成"),
    "confirm": ("acknowledge", "确认"),
    "convert": ("turn|transform", "转换"),
    "copy": ("duplicate|clone", "复制"),
    "deactivate": ("turn off|suspend", "停用"),
    "disable": ("turn off|switch off", "禁用|关掉"),
    "download": ("save|grab|get me a copy of", "下载"),
    "duplicate": ("clone|make a copy of", "复制"),
    "enable": ("turn on|switch on", "启用|开启"),
    "export": ("dump|download", "导出"),
    "follow": ("watch|keep an eye on", "关注"),
    "generate": ("produce|make", "生成"),
    "import": ("load|bring in", "导入"),
    "invite": ("ask in|send an invite to", "邀请"),
    "lock": ("freeze", "锁定"),
    "mark": ("flag", "标记"),
    "merge": ("combine", "合并"),
    "move": ("shift|relocate", "移动"),
    "pause": ("hold|suspend", "暂停"),
    "publish": ("release|go live with", "发布"),
    "refresh": ("reload|renew", "刷新"),
    "refund": ("pay back|reimburse", "退款"),
    "register": ("sign up|enrol", "注册|登记"),
    "reject": ("decline|turn down", "拒绝|驳回"),
    "resend": ("send again", "重发"),
    "reset": ("start over with", "重置"),
    "restart": ("reboot|bounce", "重启"),
    "restore": ("bring back|recover|undelete", "恢复"),
    "resume": ("continue|unpause", "继续"),
    "revoke": ("invalidate|withdraw", "吊销|撤销"),
    "run": ("execute|kick off", "运行|执行"),
    "send": ("dispatch|fire off|mail", "发送|发"),
    "start": ("begin|kick off|launch", "启动|开始"),
    "stop": ("halt|end|kill", "停止"),
    "submit": ("hand in|file", "提交"),
    "subscribe": ("sign up", "订阅"),
    "test": ("try out", "测试"),
    "trigger": ("fire|kick off", "触发"),
    "unfollow": ("stop following", "取消关注"),
    "unsubscribe": ("opt out", "退订"),
    "upload": ("attach|send up", "上传"),
    "validate": ("check|verify|is this a valid", "校验|验证"),
    "verify": ("check|confirm", "验证|核实"),
}
PREFIXES = ("please |can you |could you |I'd like to |pls |I want to ", "请|帮我|麻烦|我想|能不能")
FILLERS = {
    "name": (
        "Acme|Maria|Q3 launch|Northwind|Tom Baker|marketing|Berlin office|Priya|blue widgets|onboarding|Globex Ltd",
        "张伟|华东区|星辰科技|李娜|双十一|市场部|小王|Acme",
    ),
    "field": (
        "name|status|description|due date|amount|email|owner|address|colour|title|phone number|notes",
        "名称|状态|描述|日期|金额|邮箱|负责人|地址|备注",
    ),
    "value": ("Friday|250|done|red|12 March|$40|private|EUR|15%|sam@example.com", "周五|250|已完成|红色|3月12日|40元"),
    "when": ("this week|today|from last month|since Monday|in 2024|so far", "本周|今天|上个月|今年|最近"),
}
NOISE = re.compile(
    r"\b(a|an|the|all|of all|(a )?list of|(by|with|using|via) (its |the |their )?(\w+ )?(id|identifier|uuid|key)s?"
    r"|specifi(c|ed)|single|existing|given|new|particular|individual|one or more|paginated"
    r"|(details?|information|info) (of|about|for|on))\b"
)
PREPOSITION = re.compile(r" (of|for|in|from|on|to|associated with|belonging to|within|under|by) ")


@cache
def load_glossary():
    """Return the English synonyms and the Chinese translations of each word."""
    glossary = {}
    for line in Path(__file__).with_name("glossary.tsv").read_text(encoding="utf-8").splitlines():
        word, chinese, *english = line.split("\t")
        glossary[word] = (english[0].split(",") if english else [word], chinese.split(","))
    return glossary


def find_stem(word, known_words):
    """Return `word`, or its form without the ending -s, if that is one of `known_words`."""
    forms = (word, word.removesuffix("s"), word.removesuffix("es"), re.sub("ies$", "y", word))
    return next((form for form in forms if form in known_words), None)


def pluralize(phrase):
    return phrase if phrase.endswith("s") else re.sub("(?<=[^aeiou])y$", "ie", phrase) + "s"


def reword_phrase(phrase, is_chinese, rng):
    """Return `phrase` with some synonyms, or in Chinese. Return None if most words have no translation."""
    glossary, words = load_glossary(), phrase.split()
    stems = [find_stem(word, glossary) for word in words]
    if is_chinese:
        translated = [rng.choice(glossary[stem][1]) if stem else word for word, stem in zip(words, stems, strict=True)]
        return "".join(translated) if 3 * stems.count(None) <= len(words) else None
    for index, stem in enumerate(stems):
        if stem and rng.random() < 0.3:
            synonym = rng.choice(glossary[stem][0])
            words[index] = synonym if words[index] == stem else pluralize(synonym)
    return " ".join(words)


def parse_summary(summary, method, path):
    """Return the action, the object, and the preposition and owner if any. Return None if `summary` is unusable."""
    words = split_identifier(re.split(r"[.(:] |\(", summary.replace("'s ", " "))[0]).split()
    if not words:
        return None
    verb = find_stem(words[0], ACTIONS.keys() | OTHER_VERBS.keys())
    if verb is None and method != "GET":
        return None
    rest = " ".join(words[bool(verb) :])
    action = ACTIONS.get(verb, verb) if verb else "get"
    head, *tail = PREPOSITION.split(" ".join(NOISE.sub("", rest).split()), maxsplit=1)
    if not 0 < len(head.split()) <= 5:
        return None
    if (
        action == "get"
        and not path.endswith("}")
        and (re.search("[^su]s$", head) or re.search(r"\b(all|list)\b", rest))
    ):
        action = "list"
    if action in ("add", "remove") and not tail:
        action = {"add": "create", "remove": "delete"}[action]
    return action, head, tail if tail and len(tail[1].split()) <= 4 else None


def generate_request(summary: str, method: str, path: str, rng: random.Random) -> str | None:
    """Return a random request for the operation, or None if this attempt gives none."""
    if not (parsed := parse_summary(summary, method, path)):
        return None
    action, head, tail = parsed
    is_chinese = rng.random() < 0.3

    def choose(alternatives):
        return rng.choice(alternatives[is_chinese].split("|"))

    def choose_identifier():
        return rng.choice([str(rng.randrange(2, 9999)), f"{rng.randrange(4096):x}", choose(FILLERS["name"]), ""])

    singular = plural = reword_phrase(head, is_chinese, rng)
    if not singular:
        return None
    plural = pluralize(plural)
    values = {name: choose(alternatives) for name, alternatives in FILLERS.items()}
    values["id"] = choose_identifier() if "{" in path and not tail else ""
    if tail:
        if not (owner := reword_phrase(tail[1], is_chinese, rng)):
            return None
        identifier = choose_identifier() if "{" in path else ""
        if is_chinese:
            singular = f"按{owner}的{singular}" if tail[0] == "by" else f"{owner}{identifier}的{singular}"
        else:
            suffix = f" {tail[0]} " + rng.choice(
                [f"{owner} {identifier}", f"the {identifier} {owner}", f"this {owner}"]
            )
            singular, plural = singular + suffix, plural + suffix
    if action in TEMPLATES:
        template = choose(TEMPLATES[action])
    elif is_chinese:
        template = rng.choice(["{verb}{x}{id}", "把{x}{id}{verb}一下"])
    else:
        template = rng.choice(["{verb} {x} {id}", "{verb} the {id} {x}"])
    if action in OTHER_VERBS:
        values["verb"] = choose(OTHER_VERBS[action]) if is_chinese or rng.random() < 0.7 else action
    if rng.random() < 0.2 and not re.match(r"\{[^v]|wh|is |are |any|do |we |I |how|was|the |all |我|有", template):
        template = choose(PREFIXES) + template
    text = " ".join(template.format(x=singular, xs=plural, **values).split()).replace(" ?", "?")
    return text[0].upper() + text[1:] if rng.random() < 0.3 else text

import pytest

from reach.domain.routing.clauses import MAX_CLAUSES, build_clause_queries, split_clauses
from reach.domain.routing.tokenization import normalize_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Create a project, and then invite Sam. Also pin it!", ["Create a project", "invite Sam", "pin it"]),
        ("Pay $1,200.50 to sam@example.com", ["Pay $1,200.50 to sam@example.com"]),
        ('Rename it to "Sales and Marketing, EU"', ['Rename it to "Sales and Marketing, EU"']),
        ("Find Sam's order and Kim's invoice", ["Find Sam's order", "Kim's invoice"]),
        ("Show the standard brand", ["Show the standard brand"]),
        ("查一下订单，然后退款并通知客户。", ["查一下订单", "退款", "通知客户"]),
        ("合并这两个“发票，收据”标签", ["合并这两个“发票,收据”标签"]),
        ("and then, please", []),
    ],
)
def test_a_request_is_split_between_its_steps(text, expected):
    assert split_clauses(normalize_text(text)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Which orders are late?", []),
        ("Which orders of Harbor Dental are late?", ["Which orders of are late"]),
        ("Invite Sam, then export the PDF", ["Invite", "export the PDF"]),
        ("删掉“万圣节”标签", ["删掉标签"]),
        ('"Sales"', []),
    ],
)
def test_additional_queries_have_no_names_and_never_repeat_the_request(text, expected):
    assert build_clause_queries(text) == expected


def test_a_long_request_keeps_all_its_words_in_a_limited_number_of_clauses():
    text = ", ".join(f"step{index}" for index in range(23))
    clauses = split_clauses(text)
    assert len(clauses) == MAX_CLAUSES and ", ".join(clauses) == text

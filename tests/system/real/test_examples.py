import pytest

from examples import drafts, hidden_states

pytestmark = pytest.mark.real


def test_lookup_drafts_most_of_an_edit_and_changes_no_token(capsys):
    drafts.main()
    *_, same, length = capsys.readouterr().out.splitlines()
    assert same.endswith("True")
    assert float(length.split()[-1]) > 3


def test_hidden_states_find_the_sentence_on_cooking(capsys):
    hidden_states.main()
    assert "spaghetti" in capsys.readouterr().out.splitlines()[0]

"""Holds a model to a form: constraints become one grammar, and its matcher gives the masks."""

from .matchers import Compiler, Matcher, MatcherPool
from .replies import ReplyGrammar, may_start_blank
from .rules import Grammar, plain_grammar

__all__ = [
    "Compiler",
    "Grammar",
    "Matcher",
    "MatcherPool",
    "ReplyGrammar",
    "may_start_blank",
    "plain_grammar",
]

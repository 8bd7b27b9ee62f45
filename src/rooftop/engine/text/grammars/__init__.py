"""Holds a model to a form: constraints become one grammar, and its matcher gives the masks."""

from .matchers import Compiler, Matcher, MatcherPool
from .replies import ReplyGrammar
from .rules import Grammar, plain_grammar

__all__ = ["Compiler", "Grammar", "Matcher", "MatcherPool", "ReplyGrammar", "plain_grammar"]

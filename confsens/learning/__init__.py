"""Policy learning, from the scores of `objective` to the rules of `policy`.

`training` is the entry point, `induction` loops over the steps, and `rule_fitting` fits
one rule.

Arrays have shape (columns, rows). ``features`` is (d, n). ``scores`` is (K, n): the
weighted score of each of K actions in each row, whose total the learners maximise.
"""

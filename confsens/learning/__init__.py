"""Policy learners (trees and linear rules) and backward induction over steps.

Arrays have shape (columns, rows). ``features`` is (d, n). ``scores`` is (K, n): the
weighted score of each of K actions in each row, whose total the learners maximise.
"""

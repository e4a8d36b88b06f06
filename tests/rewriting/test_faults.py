from ctrl_ft.rewriting.rewriter import Draft, _assembled


def test_a_rewrite_lists_every_fault_with_its_sentence():
    faults = {"It is 7.": "it drops 7", "Fine.": None, "It is 9.": "it drops 9"}
    best = {(sentence, ("sad",)): Draft("Alas.", 0.1, 0, fault) for sentence, fault in faults.items()}
    rewrite = _assembled(["It is 7.", " ", "Fine.", " ", "It is 9."], ("sad",), best)
    assert rewrite.faults == [("It is 7.", "it drops 7"), ("It is 9.", "it drops 9"), (None, "it does not read as sad")]
    assert rewrite.fault == "it drops 7"

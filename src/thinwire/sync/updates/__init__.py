"""Update rules, which act around the optimizer's step."""

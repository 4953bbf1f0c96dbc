"""`train ablation`, which compares how SFT, GRPO and STR-GRPO affect a model's memory use."""

from train import *  # noqa: F403, TID251

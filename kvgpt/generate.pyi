from generate import *  # noqa: F403, TID251

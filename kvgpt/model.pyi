from model import *  # noqa: F403, TID251

"""What serves a layer that has no `backward`: the tape of each call, and the layers inside it."""

"""The reference device. It defines each op's result in plain torch, on any torch device."""

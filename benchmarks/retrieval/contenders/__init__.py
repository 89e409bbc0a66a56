"""Each contender's side. A peer's module runs in that peer's environment, without the plugin."""

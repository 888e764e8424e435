"""From an image to the features that stand in a prompt for it. It runs in the engine process, and knows no layout."""

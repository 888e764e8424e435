"""From an image to the features that stand in a prompt for it. It runs in the front process, and knows no layout."""

"""Which requests' rows make each step, and the thread that sends the steps to the ranks."""

"""What `prefixgate up` does: a whole deployment as child processes of one command."""

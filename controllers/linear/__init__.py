"""Linear function approximation over sparse features: tables, tile coding, RBFs and others."""

"""Operations research tasks: scheduling, production, inventory, channel allocation and trading."""

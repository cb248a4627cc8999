constexpr float kFactor = 2;

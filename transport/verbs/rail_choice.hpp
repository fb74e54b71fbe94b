#pragma once

#include "shardwire/transport/verbs/rail.hpp"

namespace shardwire {

struct rail_choice {
  rail_list all;
  rail_list chosen;
  rail_list spare; ///< The others that the settings allow, for owners that no chosen one reaches.
  std::vector<std::string> problems; ///< With devices that would not open, or unusable ports.

  /// Why none was chosen.
  error explain_none() const;
};

/// Opens every port, and picks by the settings and by PCI distance. Only bad settings fail it.
expected<rail_choice> choose_rails(const verbs_api& api, const settings& options);

} // namespace shardwire

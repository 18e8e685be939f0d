// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Federation as F} from "../Federation.sol";
import {Harness} from "./Harness.sol";

contract EndingTest is Harness {
    function setUp() external {
        _begin(9);
    }

    function testTheLastRoundEndsItAndRefundsTheRest() external {
        _begin(1);
        _submitAll(1);
        _endsWith(_scored(1, HALVING, 0), "", POOL - REWARD);
        VM.assertEq(_member(address(this)).unclaimedWei, uint256(POOL - REWARD), "refund");
    }

    function testThreeIdleRoundsInARowEndIt() external {
        for (uint32 round = 1; round < 6; ++round) {
            _submitAll(round);
            _finalize(round == 3 ? _result(round) : _idle(round));
        }
        _submitAll(6);
        _endsWith(_idle(6), "too few usable updates", POOL);
    }

    function testAShortFederationThatLearnedNothingSaysSo() external {
        _begin(1);
        _submitAll(1);
        _endsWith(_idle(1), "too few usable updates", POOL);
    }

    function testNothingMovesAfterTheEnd() external {
        VM.expectEmit();
        emit F.Ended("budgets spent", POOL);
        fed.close("budgets spent");
        bytes[7] memory calls = [
            abi.encodeCall(fed.admit, (new F.Admission[](0))),
            abi.encodeCall(fed.start, ()),
            abi.encodeCall(fed.close, ("again")),
            abi.encodeCall(fed.join, ()),
            abi.encodeCall(fed.submit, (1, _cid(0), 0)),
            abi.encodeCall(fed.closeRound, (1)),
            abi.encodeCall(fed.fund, ())
        ];
        for (uint256 i; i < calls.length; ++i) {
            (, bytes memory reply) = address(fed).call(calls[i]);
            VM.assertEq(reply, abi.encodeWithSelector(F.WrongPhase.selector, F.Phase.Ended), "error");
        }
    }

    function testAReasonIsNeitherEmptyNorLong() external {
        _refused(F.BadLength.selector, abi.encode(0));
        fed.close("");
        _refused(F.BadLength.selector, abi.encode(513));
        fed.close(string(new bytes(513)));
    }

    function testTheOwnerCannotCloseOverWorkThatCanBePaid() external {
        _submit(A, 1);
        _cannotClose();
        _submit(B, 1);
        _wait(365 days);
        _cannotClose();
        fed.closeRound(1);
        _wait(30 days - 1);
        _cannotClose();
    }

    function testTheOwnerClosesARoundThatMissedItsDeadline() external {
        _submit(A, 1);
        _wait(DEADLINE_S);
        fed.close("too few peers");
        _isAt(F.Phase.Ended, 1);
    }

    function testTheOwnerClosesAtOnceWhenTooFewPeersAreLeft() external {
        _submitAll(1);
        F.Result memory result = _result(1);
        result.penalties = new F.Penalty[](2);
        (result.penalties[0], result.penalties[1]) = (F.Penalty(B, false), F.Penalty(C, false));
        _finalize(result);
        _submit(A, 2);
        fed.close("too few peers");
        _isAt(F.Phase.Ended, 2);
    }

    function testLostAggregatorsDoNotLockThePool() external {
        _submitAll(1);
        _wait(DEADLINE_S + 30 days);
        fed.close("no quorum");
        fed.withdraw();
        VM.assertEq(address(this).balance, POOL, "refund");
    }

    function testALostOwnerDoesNotLockTheStakes(bool inSetup) external {
        if (inSetup) {
            _deploy(9);
            _wait(365 days);
            _admit(A, 1, "");
            _join(A, STAKE);
        }
        _wait((inSetup ? 0 : DEADLINE_S) + 30 days - 1);
        _refused(F.NotOwner.selector, abi.encode(A));
        VM.prank(A);
        fed.close("a peer's words");
        _wait(1);
        VM.expectEmit();
        emit F.Ended("abandoned", POOL);
        VM.prank(A);
        fed.close("a peer's words");
        _withdraw(A);
        VM.assertEq(A.balance, STAKE, "stake");
    }

    function _cannotClose() private {
        _refused(F.RoundInProgress.selector, abi.encode(1));
        fed.close("early");
    }

    function _endsWith(F.Result memory result, string memory reason, uint256 refundWei) private {
        bytes[] memory signatures = _quorum(result);
        VM.expectEmit();
        emit F.Ended(reason, refundWei);
        fed.finalize(result, signatures);
        _isAt(F.Phase.Ended, result.round);
    }

    function _idle(uint32 round) private view returns (F.Result memory result) {
        result = _result(round);
        result.model = fed.model();
    }
}
